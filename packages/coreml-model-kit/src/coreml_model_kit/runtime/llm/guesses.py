"""Guesses at the next tokens, with no draft model: from copies, and from earlier predictions.

Every guess has a kind, such as "it continues a match of three tokens". How often each kind has come
true is counted as the model writes, so the chances suit the job, the model and the temperature.
"""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from coreml_model_kit.llm_names import ANY_TOKEN, SUCCESSORS_KEPT
from mlprogram.types import Array

_LONGEST_MATCH = 8  # longer ones are no surer
_MATCHES_KEPT = 6
_RECENT_PLACES = 24  # of one token
_EDIT_REACH = 4  # tokens that an edit may add or drop
_SURE_MATCH = 3  # from this length on, a match is a copy that an edit can interrupt
_LEAST_ODDS = 5.0  # a successor's logit may be this far below the best
_MOST_KEYS = 2**16
_PRIOR_CASES, _MEMORY = 6.0, 0.995

Kind = tuple[str, int]
Successors = list[tuple[int, float]]


class Guess(NamedTuple):
    """`parent` is the node that it follows: 0 for the text's end, or n for guess n - 1."""

    token: int
    parent: int
    chance: float  # that the reply gets this far


class _Place(NamedTuple):
    """The end of a text or of a path of guesses.

    Each match is a length, and the index after an earlier copy of that many of the last tokens.
    `source` is the index at which a copy broke off `since` tokens ago, or None.
    """

    last: tuple[int, int]
    matches: list[tuple[int, int]]
    source: int | None = None
    since: int = 0


def likeliest(logits: Array) -> Successors:
    """[vocabulary] -> the best few ids with their probabilities. No sort of a vocabulary."""
    ids = np.flatnonzero(logits >= logits.max() - _LEAST_ODDS)
    if len(ids) > SUCCESSORS_KEPT:
        ids = ids[np.argpartition(logits[ids], -SUCCESSORS_KEPT)[-SUCCESSORS_KEPT:]]
    if not len(ids):  # a row that is not finite
        return []
    weights = np.exp(logits[ids] - logits[ids].max())
    return list(zip(ids.tolist(), (weights / weights.sum()).tolist(), strict=True))


class Memory:
    """What outlasts a reply: the model's predictions by the last one or two tokens, and the counts.

    `seed` is int32 [entries, 4]: the two tokens, a successor, and its probability in thousandths.
    """

    def __init__(self, seed: Array | None = None) -> None:
        self._seed = defaultdict[tuple[int, int], Successors](list)
        for before, last, token, thousandths in [] if seed is None else seed.tolist():
            self._seed[before, last].append((token, thousandths / 1000))
        self._seen: dict[tuple[int, int], Successors] = {}
        self._counts: dict[Kind, tuple[float, float]] = {}

    def clear(self) -> None:
        self._seen.clear()
        self._counts.clear()

    def successors(self, key: tuple[int, int]) -> Successors:
        return self._seen.get(key) or self._seed.get(key, [])

    def learn(self, last: tuple[int, int], successors: Successors) -> None:
        if len(self._seen) > _MOST_KEYS:
            self._seen = dict(itertools.islice(self._seen.items(), _MOST_KEYS // 2, None))
        self._seen[last] = successors
        # One token has many contexts, so its successors are a running mean.
        mean = defaultdict[int, float](float)
        for token, share in (*self.successors((ANY_TOKEN, last[1])), *successors):
            mean[token] += share / 2
        best = sorted(mean.items(), key=lambda each: -each[1])[:SUCCESSORS_KEPT]
        self._seen[ANY_TOKEN, last[1]] = best

    def chance(self, kind: Kind) -> float:
        hits, cases = self._counts.get(kind, (0, 0))
        return (hits + _PRIOR_CASES * _prior(kind)) / (cases + _PRIOR_CASES)

    def count(self, kind: Kind, *, came_true: bool) -> None:
        hits, cases = self._counts.get(kind, (0, 0))
        self._counts[kind] = hits * _MEMORY + came_true, cases * _MEMORY + 1


def _prior(kind: Kind) -> float:
    name, size = kind
    if name == "copy":
        return size / (size + 2.5)
    if name in ("pair", "token"):  # `size` is the model's own probability, in eighths
        return (size + 0.4) / (14 if name == "pair" else 20)
    return 0.1


class Guesser:
    """For one prompt and its reply. With `only_copies`, it makes no use of earlier predictions."""

    def __init__(self, memory: Memory, prompt: Sequence[int], *, only_copies: bool = False) -> None:
        self._only_copies = only_copies
        self._memory, self._text = memory, list(prompt)
        self._after = defaultdict[int, list[int]](
            list
        )  # for each token, the indices that follow it
        for index, token in enumerate(prompt[:-1], 1):
            self._after[token].append(index)
        self._place = _Place((ANY_TOKEN, ANY_TOKEN), [])
        for end, token in list(enumerate(prompt, 1))[-_LONGEST_MATCH:]:
            self._place = self._advance(self._place, token, end)

    def append(self, token: int) -> None:
        """The model's real next token."""
        for guessed, kind in self._candidates(self._place):
            self._memory.count(kind, came_true=guessed == token)
        self._after[self._text[-1]].append(len(self._text))
        self._text.append(token)
        self._place = self._advance(self._place, token, len(self._text))

    def propose(
        self, count: int, forced: Sequence[int] = (), *, least: float = 0, branches: bool = True
    ) -> list[Guess]:
        """The likeliest `count` guesses with a chance of at least `least`, the best first.

        `forced` tokens are sure to come next. Without `branches`, each follows the one before.
        """
        guesses, places = list[Guess](), [self._place]
        waiting: list[tuple[float, int, int]] = []
        while len(guesses) < count:
            node = len(guesses)
            reached = guesses[-1].chance if guesses else 1.0
            chances = {forced[node]: 1.0} if node < len(forced) else self._chances(places[-1])
            if not branches:
                waiting.clear()
            for token, chance in chances.items():
                heapq.heappush(waiting, (-reached * chance, node, token))
            if not waiting or -waiting[0][0] < least:
                break
            cost, parent, token = heapq.heappop(waiting)
            guesses.append(Guess(token, parent, -cost))
            places.append(self._advance(places[parent], token, len(self._text)))
        return guesses

    def _advance(self, place: _Place, token: int, end: int) -> _Place:
        """Only copies that end before `end` count, since a token must follow each."""
        text = self._text
        lengths = dict.fromkeys(self._after.get(token, [])[-_RECENT_PLACES:], 1)
        for length, index in place.matches:
            if text[index] == token:
                lengths[index + 1] = min(length + 1, _LONGEST_MATCH)
        source, since = place.source, place.since + 1
        if place.matches and place.matches[0][0] >= _SURE_MATCH:
            index = place.matches[0][1]
            source, since = (None, 0) if text[index] == token else (index, 1)
        if source is not None and since > 2 * _EDIT_REACH:
            source = None
        if source is not None:  # the copy is taken up again at the first token that fits
            reach = range(source, min(source + _EDIT_REACH + since, end))
            if (again := next((i for i in reach if text[i] == token), None)) is not None:
                lengths[again + 1] = max(lengths.get(again + 1, 0), _SURE_MATCH)
        matches = sorted(((n, index) for index, n in lengths.items() if index < end), reverse=True)
        return _Place((place.last[1], token), matches[:_MATCHES_KEPT], source, since)

    def _candidates(self, place: _Place) -> Iterator[tuple[int, Kind]]:
        text, copied = self._text, set[int]()
        for length, index in place.matches:
            if text[index] not in copied:
                yield text[index], ("other copy" if copied else "copy", length)
                copied.add(text[index])
        if place.source is not None and not (place.matches and place.matches[0][0] >= _SURE_MATCH):
            for skipped, token in enumerate(text[place.source : place.source + _EDIT_REACH]):
                yield token, (f"{min(place.since, 3)} after an edit", skipped)
        if self._only_copies:
            return
        for name, key in (("pair", place.last), ("token", (ANY_TOKEN, place.last[1]))):
            for token, probability in self._memory.successors(key):
                yield token, (name, int(8 * probability))

    def _chances(self, place: _Place) -> dict[int, float]:
        chances: dict[int, float] = {}
        for token, kind in self._candidates(place):
            high, low = sorted((chances.get(token, 0.0), self._memory.chance(kind)), reverse=True)
            chances[token] = high + (1 - high) * low / 2  # the sources are far from independent
        total = sum(chances.values())
        if total > 1:  # the surest keeps its chance, and the others share what is left
            best = max(chances, key=chances.__getitem__)
            scale = (1 - chances[best]) / (total - chances[best])
            chances = {t: each if t == best else each * scale for t, each in chances.items()}
        return chances
