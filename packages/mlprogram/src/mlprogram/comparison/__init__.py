"""Two forms of one model, run side by side, to find the op that makes them differ."""

from collections.abc import Iterable, Mapping
from typing import Any

from mlprogram.comparison.lockstep import Lockstep
from mlprogram.comparison.stepping import Allowance, Stepper
from mlprogram.differences import Comparison, combine
from mlprogram.engines.saved_inputs import prepare_call
from mlprogram.errors import InputError
from mlprogram.types import Engine, ModelSource


def compare(
    reference: ModelSource,
    candidate: ModelSource,
    inputs: Mapping[str, Any] | Iterable[Mapping[str, Any]],
    *,
    function: str | None = None,
    engine: Engine = "numpy",
    reference_engine: Engine = "numpy",
) -> Comparison:
    """Each op's own error in `candidate`, and the error that has accumulated up to it.

    `inputs` is one call, or several that share a state. A value under a state's name is written
    to that state before the call. `engine` runs the candidate: give one path twice to compare
    two engines.
    """
    allowance = Allowance()
    first = Stepper(reference, function, reference_engine, allowance)
    second = Stepper(candidate, function, engine, allowance)
    pair = Lockstep(first, second, second.path.absolute().name)
    states = first.make_state(), second.make_state()
    calls = 0
    for call in [inputs] if isinstance(inputs, Mapping) else inputs:
        given = prepare_call(first.signature, call, *states)
        pair.predict((given, given), states)
        calls += 1
    if not calls:
        raise InputError("inputs: expected at least one call, found none.")
    return combine([pair.result()])
