"""Which conversations a worker has lately served, and so is likely to have in its prefix cache."""

from collections import deque

from coreml_serve import jobs

_KEPT = 5  # a worker's own cache, and the four copies that it keeps
_PIECE = 256  # characters of a raw prompt


def fingerprint(job: jobs.Job | None) -> frozenset[int]:
    """A hash of each start of the prompt. Two prompts share as many as they share turns."""
    if not isinstance(job, jobs.Write):
        return frozenset()
    if isinstance(prompt := job.prompt, str):
        pieces = [prompt[start : start + _PIECE] for start in range(0, len(prompt), _PIECE)]
    else:
        pieces = [f"{message['role']}:{message['content']}" for message in prompt]
    starts, start = set(), 0
    for piece in pieces:
        starts.add(start := hash((start, piece)))
    return frozenset(starts)


class Affinity:
    def __init__(self) -> None:
        self._recent = deque[frozenset[int]](maxlen=_KEPT)

    def note(self, prompt: frozenset[int]) -> None:
        """A conversation's new turn takes the place of its last one, as it does in the cache."""
        if prompt:
            others = (earlier for earlier in self._recent if not earlier <= prompt)
            self._recent = deque([*others, prompt], _KEPT)

    def shared_with(self, prompt: frozenset[int]) -> int:
        return max((len(prompt & earlier) for earlier in self._recent), default=0)
