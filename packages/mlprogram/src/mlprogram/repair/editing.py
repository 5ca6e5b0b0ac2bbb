"""One pass of changes to a function. Ops inside loops and branches are left as they are.

A name always stands for the same value. A rewrite gives a value of another size a new name, and
`Edit.finish` drops what nothing reads any more.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mlprogram.analysis.dataflow import Dataflow
from mlprogram.reader.program import Argument, Constant, EditedOp, Function, Op, Type, Variable
from mlprogram.types import Array

_MIL_DTYPES = {"float16": "fp16", "float32": "fp32"}


@dataclass(frozen=True, kw_only=True)
class Change:
    """What one `rewrite` did at the op `where`, which is `function:op`, and what it had `found`."""

    rewrite: str
    where: str
    layer: str | None
    found: str
    done: str


class Edit(Dataflow):
    """Its index is of the function as it was. `shared` are the weights that other functions use."""

    def __init__(self, function: Function, shared: frozenset[Hashable] = frozenset()) -> None:
        super().__init__(function)
        self.shared = shared
        self.changes: list[Change] = []
        self.top_ops = [op for op in function.body.ops if not op.is_constant]
        self._new: dict[Op, list[Op]] = {}
        self._current: list[Op] = []
        self._prefix = ""
        self._counts: Counter[str] = Counter()

    def fp16_ops(self, *types: str) -> Iterator[Op]:
        top = set(self.top_ops)
        return (op for op in super().fp16_ops(*types) if op in top)

    def report(self, rewrite: str, op: Op, *, found: str, done: str) -> None:
        where, layer = f"{self.function.name}:{self.name_of(op)}", self.layers.get(op)
        self.changes.append(
            Change(rewrite=rewrite, where=where, layer=layer, found=found, done=done)
        )

    def replacing(self, op: Op) -> None:
        """The ops that are added from now on take the place of this one."""
        self._current = self._new[op] = []
        self._prefix = op.outputs[0].name if op.outputs else op.name

    def keep(
        self,
        op: Op,
        inputs: Mapping[str, Sequence[Argument]] | None = None,
        outputs: Sequence[Variable] | None = None,
    ) -> None:
        """Add an op that exists, perhaps with other operands or results."""
        if inputs or outputs:
            self._types.update((each.name, each.type) for each in outputs or ())
            op = EditedOp(
                op.type,
                outputs[0].name if outputs else op.name,
                {**op.inputs, **{key: tuple(each) for key, each in (inputs or {}).items()}},
                tuple(outputs or op.outputs),
                op.blocks,
                origin=op.origin if isinstance(op, EditedOp) else op,
            )
        self._current.append(op)

    def add(self, op_type: str, result: Type | Variable, /, **inputs: Any) -> str:
        """Add a new op. An operand is a name, or a value: a float takes the result's dtype."""
        if isinstance(result, Type):
            result = Variable(self.new_name(f"{self._prefix}_{op_type}"), result)
        arguments = {
            key: (each if isinstance(each, str) else self.constant(each, result.type.dtype),)
            for key, each in inputs.items()
        }
        self._types[result.name] = result.type
        self._current.append(Op(op_type, result.name, arguments, (result,)))
        return result.name

    def constant(self, value: Any, dtype: str, *, named_after: Argument | None = None) -> str:
        """Add a `const`. `dtype` is that of a plain value, if it is floating-point."""
        if not isinstance(value, Constant):
            array = np.asarray(value)
            dtype = {"b": "bool", "i": "int32", "U": "string"}.get(array.dtype.kind, dtype)
            array = array if dtype == "string" else array.astype(dtype)
            value = Constant(Type(dtype, array.shape), object(), array.copy)
        stem = named_after if isinstance(named_after, str) else f"{self._prefix}_const"
        result = Variable(self.new_name(stem), value.type)
        self._types[result.name] = result.type
        self._current.append(Op("const", result.name, {"val": (value,)}, (result,)))
        return result.name

    def cast(self, x: Argument, dtype: str, result: Variable | None = None) -> str:
        name = self.constant(_MIL_DTYPES[dtype], "string")
        return self.add("cast", result or replace(self.type(x), dtype=dtype), x=x, dtype=name)

    def reduce(self, op_type: str, x: str, axes: Sequence[int]) -> str:
        """The reduced axes are kept, with a length of 1."""
        type = self.type(x)
        shape = list(type.shape or ())
        for axis in axes:
            shape[axis] = 1
        reduced = replace(type, shape=tuple(shape))
        return self.add(op_type, reduced, x=x, axes=np.array(axes, np.int32), keep_dims=True)

    def new_name(self, stem: str) -> str:
        while (name := f"{stem}_{self._counts[stem]}") in self._types:
            self._counts[stem] += 1
        self._counts[stem] += 1
        return name

    def finish(self) -> Function:
        body = self.function.body
        ops = [new for op in body.ops for new in self._new.get(op, (op,))]
        wanted, live = set(body.outputs), []
        for op in reversed(ops):
            has_effect = op.type == "write_state" or op.blocks
            if has_effect or any(output.name in wanted for output in op.outputs):
                live.append(op)
                wanted.update(op.reads())
        return replace(self.function, body=replace(body, ops=tuple(reversed(live))))


def derived(
    constant: Constant, label: Hashable, change: Callable[[Array], Array], dtype: str | None = None
) -> Constant:
    """A constant that is worked out whenever it is read, so that no weight stays in memory."""
    type = replace(constant.type, dtype=dtype or constant.type.dtype)
    return Constant(
        type,
        (constant.key, label),
        lambda: np.asarray(change(constant.read()), type.dtype),
        is_stored=constant.is_stored,
    )
