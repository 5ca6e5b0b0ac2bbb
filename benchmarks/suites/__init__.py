"""The rows, in suites. A suite's sides are in memory together, and gone before the next begins.

Libraries are imported inside each side's function, so that no side pays for another's.
"""

from benchmarks.suites import (
    gemma,
    gpt2,
    moss,
    omnivoice,
    palette,
    scaling,
    serving,
    start_up,
    zenz,
)

SUITES = [
    each.ROWS for each in (gpt2, zenz, moss, omnivoice, gemma, serving, palette, start_up, scaling)
]
