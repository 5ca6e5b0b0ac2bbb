"""Where our side of a row spends its time: each kernel of the `native` engine, and all the rest."""

import time
from collections import Counter
from typing import Any
from unittest import mock

from benchmarks.rows import Figure
from benchmarks.workers import prepare_quietly
from benchmarks.workspace import Workspace
from mlprogram.engines.native.kernels import NUMBERS
from mlprogram.engines.native.tape.player import Tape

_NAMES = {
    "MULTIPLY": "products",
    "CONVOLVE": "products",
    "ATTEND": "attention",
    "SURVEY": "attention",
    "MAP": "elementwise ops and copies",
    "REDUCE": "reductions",
    "GATHER": "lookups",
    "LOCATE": "lookups",
}
_KINDS = {NUMBERS[kernel]: name for kernel, name in _NAMES.items()}


def profile(figure: Figure, workspace: Workspace) -> str:
    """One run of a job as it is, and one an instruction at a time, which divides the tapes' time.

    What a call that plays nothing takes is taken off each instruction's.
    """
    job = prepare_quietly(figure.side, workspace)[figure.job]
    play_to, kinds, on_tapes = Tape._play_to, Counter[str](), list[float]()

    def whole(*arguments: Any) -> None:
        start = time.perf_counter()
        play_to(*arguments)
        on_tapes.append(time.perf_counter() - start)

    def stepwise(tape: Tape, end: int, place: Any, bases: object) -> None:
        while (at := place.value) < end:
            start = time.perf_counter_ns()
            tape._play(tape._words, place, at, bases, tape._threads)
            middle = time.perf_counter_ns()
            tape._play(tape._words, place, at + 1, bases, tape._threads)
            kinds[_KINDS[tape._words[at]]] += time.perf_counter_ns() - 2 * middle + start

    with mock.patch.object(Tape, "_play_to", stepwise):
        job()
    with mock.patch.object(Tape, "_play_to", whole):
        start = time.perf_counter()
        job()
        total = time.perf_counter() - start

    seconds = {name: sum(on_tapes) * each / kinds.total() for name, each in kinds.most_common()}
    seconds["Python and NumPy"] = total - sum(on_tapes)
    return "\n".join(f"  {n:28}{each:9.3f} s {each / total:6.1%}" for n, each in seconds.items())
