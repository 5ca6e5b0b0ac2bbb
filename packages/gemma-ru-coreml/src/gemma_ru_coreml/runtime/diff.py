"""A unified diff of a text and its correction.

No edit adds or removes a line, so the lines pair off. difflib would search, in quadratic time.
"""

import io
from collections.abc import Iterator
from itertools import groupby

_CONTEXT = 3


def unified_diff(before: str, after: str, name: str) -> Iterator[str]:
    old, new = (io.StringIO(text).readlines() for text in (before, after))
    hunks: list[range] = []
    for number, (was, now) in enumerate(zip(old, new, strict=True)):
        if was != now:
            start = max(number - _CONTEXT, 0)
            if hunks and start <= hunks[-1].stop:
                start = hunks.pop().start
            hunks.append(range(start, min(number + 1 + _CONTEXT, len(old))))

    if hunks:
        yield f"--- {name}\n+++ {name}\n"
    for hunk in hunks:
        place = f"{hunk.start + 1},{len(hunk)}" if len(hunk) > 1 else hunk.start + 1
        yield f"@@ -{place} +{place} @@\n"
        for is_same, run in groupby(hunk, lambda number: old[number] == new[number]):
            numbers = list(run)
            for sign, lines in [(" ", old)] if is_same else [("-", old), ("+", new)]:
                yield from (sign + _ended(lines[number]) for number in numbers)


def _ended(line: str) -> str:
    return line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n"
