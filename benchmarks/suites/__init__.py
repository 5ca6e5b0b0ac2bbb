"""The rows, in suites. A suite's sides are in memory together, and gone before the next begins.

Libraries are imported inside each side's function, so that no side pays for another's.
"""

from benchmarks.suites import (
    converted,
    gemma,
    gpt2,
    moss,
    omnivoice,
    palette,
    scaling,
    serving,
    smollm2,
    start_up,
    zenz,
)

SUITES = [
    smollm2.SMALL_ROWS,
    smollm2.LARGE_ROWS,
    smollm2.PROMPT_ROWS,
    converted.ROWS,
    *(s.ROWS for s in (gpt2, zenz, moss, omnivoice, gemma, serving, palette, start_up, scaling)),
]
