"""Who makes and who reads each value of a function. The lint, costs and fp16 engine ask this."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from mlprogram.errors import damaged
from mlprogram.reader.program import Argument, Constant, Function, Op, Type
from mlprogram.types import Array

RESHAPES = frozenset(
    {"expand_dims", "flatten2d", "identity", "reshape", "reshape_like", "squeeze", "transpose"}
)
SLICES = frozenset({"slice_by_index", "slice_by_size", "split"})
CONVOLUTIONS = frozenset({"conv", "conv_transpose"})
LOOKUPS = frozenset({"gather", "gather_along_axis", "gather_nd"})
MOVES = RESHAPES | SLICES | {"concat", "reverse", "slice_update", "stack", "tile"}
"""Ops that only copy values from place to place."""

MASKED = -5000.0
"""A score at or below this is masked. Masks are written as anything from -1e4 to minus infinity."""

_MASK_PATH = MOVES | {"add", "cast", "maximum", "minimum", "select"}
_PARAMETER = re.compile(r"(?:p_)?(.+)_(?:weight|bias)(?:_.*)?")


class Dataflow:
    """An index over one function. `ops` are those that run at each call, in order."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.unread = 0  # how often a value was wanted from an absent weight file
        self.ops: list[Op] = []
        self.constant_ops: list[Op] = []
        self.producers: dict[str, Op] = {}
        self.readers: dict[str, list[Op]] = defaultdict(list)
        self._types = {variable.name: variable.type for variable in function.body.inputs}
        for op in function.body.walk():
            (self.constant_ops if op.is_constant else self.ops).append(op)
            for variable in op.outputs:
                self.producers[variable.name] = op
                self._types[variable.name] = variable.type
            for block in op.blocks:
                self._types.update((variable.name, variable.type) for variable in block.inputs)
            for name in variables(op):
                self.readers[name].append(op)

    def type(self, argument: Argument) -> Type:
        return self._types[argument] if isinstance(argument, str) else argument.type

    def shape(self, op: Op, parameter: str) -> tuple[int | None, ...]:
        """An operand's shape; empty if its rank is unknown."""
        return self.type(op.inputs[parameter][0]).shape or ()

    def producer(self, argument: Argument) -> Op | None:
        return self.producers.get(argument) if isinstance(argument, str) else None

    def origin(
        self, argument: Argument, through: Collection[str] = RESHAPES | {"cast"}
    ) -> Op | None:
        """The op that computed a value, looking back through ops that leave it as it is."""
        op = self.producer(argument)
        while op is not None and op.type in through:
            op = self.producer(op.inputs["x"][0])
        return op

    def is_constant(self, argument: Argument) -> bool:
        op = self.producer(argument)
        return isinstance(argument, Constant) or (op is not None and op.is_constant)

    def stored(self, argument: Argument) -> Constant | None:
        """The constant behind an argument, if it is stored as it is used."""
        op = self.producer(argument)
        source = op.inputs["val"][0] if op is not None and op.type == "const" else argument
        return source if isinstance(source, Constant) else None

    def value(self, op: Op, parameter: str) -> Array | None:
        """An operand's value, if it is given and is a plain constant."""
        constant = self.stored(op.inputs[parameter][0]) if parameter in op.inputs else None
        if constant is None:
            return None
        self.unread += constant.is_absent
        return None if constant.is_absent else constant.read()

    def constants_behind(self, op: Op) -> Iterator[Op]:
        """The constant ops that an op reads, each after those that it is made from."""
        for name in op.reads():
            if (source := self.producers.get(name)) and source.is_constant:
                yield from self.constants_behind(source)
                yield source

    def fp16_ops(self, *types: str) -> Iterator[Op]:
        """The ops of these types whose operand `x` is fp16."""
        ops = (op for op in self.ops if op.type in types)
        return (op for op in ops if self.type(op.inputs["x"][0]).dtype == "float16")

    def name_of(self, op: Op) -> str:
        """What every check calls an op: its first result, which is also what a waiver names."""
        return self.public_name(op.outputs[0].name) if op.outputs else op.name

    def public_name(self, name: str) -> str:
        """The input or output that a tensor is just a reshape or cast of, or else its own name."""
        return self._features.get(name, name)

    @cached_property
    def _features(self) -> dict[str, str]:
        same = [op for op in self.ops if op.type in RESHAPES or op.type == "cast"]
        names = {name: name for name in self.function.body.outputs}
        for op in reversed(same):
            source, result = op.inputs["x"][0], op.outputs[0].name
            if isinstance(source, str) and result in names:
                names.setdefault(source, names[result])
        inputs = {each.name: each.name for each in self.function.body.inputs}
        given = dict(inputs)
        for op in same:
            if isinstance(source := op.inputs["x"][0], str) and source in given:
                given[op.outputs[0].name] = given[source]
        return given | names | inputs

    @cached_property
    def softmax_inputs(self) -> set[str]:
        """Values that are only ever added into a softmax, where minus infinity does no harm."""
        names: set[str] = set()

        def absorbs(op: Op, name: str) -> bool:
            if op.type == "scaled_dot_product_attention":
                return name in op.inputs.get("attn_mask", ())
            passes_on = op.type in _MASK_PATH and all(each.name in names for each in op.outputs)
            return op.type == "softmax" or passes_on

        for name in reversed(self._types):
            readers = self.readers.get(name)
            is_output = name in self.function.body.outputs
            if readers and not is_output and all(absorbs(op, name) for op in readers):
                names.add(name)
        return names

    @cached_property
    def layers(self) -> dict[Op, str]:
        """The layer that each op belongs to, where names give it away.

        An op called `h_3_attn_matmul_2` is in `h_3_attn`. Converted torch models name only their
        weights, so an op without one is placed between its nearest neighbours that have one.
        """
        layers = {op: name for op in self.ops if (name := self._own_layer(op))}
        following: dict[Op, str | None] = {}
        before = after = None
        for op in reversed(self.ops):
            following[op] = after = layers.get(op, after)
        for op in self.ops:
            after = following[op]
            if op in layers:
                before = layers[op]
            elif before and after:
                layers[op] = before if before == after else f"between {before} and {after}"
            elif before or after:
                layers[op] = f"after {before}" if before else f"before {after}"
        return layers

    def _own_layer(self, op: Op) -> str | None:
        # coremltools splits its own op for a state into a write and a read, named after it.
        kind = rf"(?:coreml_update_state(?:_\d+)?_)?{re.escape(op.type)}(?:_\d+)?"
        if (named := re.fullmatch(rf"(?:(.+?)_)??{kind}", op.name)) and named[1]:
            return named[1]
        # A weight comes first: the converter makes up a bias, and its name, where there is none.
        constants = sorted(filter(self.is_constant, variables(op)), key=lambda n: ("bias" in n, n))
        return next((found[1] for name in constants if (found := _PARAMETER.fullmatch(name))), None)


@contextmanager
def reading(package: Path, function: str) -> Iterator[None]:
    """A program can parse and still lack an operand, or have one of the wrong rank or type."""
    try:
        yield
    except (LookupError, TypeError, ValueError) as error:
        problem = f"function {function!r} has an op that does not fit its type ({error!r})"
        raise damaged(package, problem) from error


def variables(op: Op) -> Iterator[str]:
    """The names among an op's own arguments."""
    return (each for arguments in op.inputs.values() for each in arguments if isinstance(each, str))
