"""What a sound program satisfies beyond parsing. Engines and the lint rely on all of it."""

from collections import ChainMap

from mlprogram.errors import damaged
from mlprogram.reader.program import Argument, Block, Function, Op, Variable
from mlprogram.reader.signature import Signature

_Scope = ChainMap[str, str]
"""For each visible name: "constant", "state" or "computed"."""


def check_function(function: Function, signature: Signature, where: str) -> None:
    """Refuse a function with a dangling name, or one that is not what its description says."""
    where = f"{where}: function {function.name!r}"
    _check_block(function.body, ChainMap(), where)

    taken = {variable.name: variable.type for variable in function.body.inputs}
    states = {name for name, type in taken.items() if type.kind == "state"}
    for role, described, actual in (
        ("inputs", signature.inputs, taken.keys() - states),
        ("states", signature.states, states),
        ("outputs", signature.outputs, set(function.body.outputs)),
    ):
        if described.keys() != actual:
            raise damaged(where, f"expected the {role} {sorted(described)}, found {sorted(actual)}")
    for name, feature in signature.states.items():
        if feature.shape != taken[name].shape:
            raise damaged(where, f"the description gives state {name!r} another shape")


def _check_block(block: Block, outer: _Scope, where: str) -> None:
    scope = outer.new_child()

    def define(variable: Variable, role: str) -> None:
        if variable.name in scope:
            raise damaged(where, f"{variable.name!r} is defined twice")
        scope[variable.name] = "state" if variable.type.kind == "state" else role

    for variable in block.inputs:
        define(variable, "computed")
    for op in block.ops:
        if problem := _problem(op, scope):
            raise damaged(where, f"{op.type} {op.name!r} {problem}")
        for inner in op.blocks:
            _check_block(inner, scope, where)
        for variable in op.outputs:
            define(variable, "constant" if op.is_constant else "computed")
    for name in block.outputs:
        if scope.get(name, "state") == "state":
            raise damaged(where, f"nothing computes the result {name!r}")


def _problem(op: Op, scope: _Scope) -> str | None:
    def role(argument: Argument) -> str | None:
        return scope.get(argument) if isinstance(argument, str) else "constant"

    touches_state = op.type in ("read_state", "write_state")
    for parameter, arguments in op.inputs.items():
        if not arguments or (op.is_constant and len(arguments) > 1):
            return f"has {len(arguments)} values for {parameter}"
        for argument in arguments:
            if role(argument) is None:
                return f"reads {argument!r}, which nothing before it defines"
            if op.is_constant and role(argument) != "constant":
                return f"needs a constant for {parameter}"
            if (role(argument) == "state") != (touches_state and parameter == "input"):
                return f"has a {role(argument)} value for {parameter}"
    if op.type == "const" and "val" not in op.inputs:
        return "has no value"
    if not op.outputs and op.type != "write_state":
        return "has no result"
    return None
