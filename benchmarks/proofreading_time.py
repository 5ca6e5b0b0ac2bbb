"""Proofreading with a loaded model, beside llama.cpp with and without n-gram guesses.

llama.cpp's guessing is in its server, and not in its library. So its rule, `ngram-simple`, is
applied here around its own `llama_decode`, at each of several settings, and the best one counts.
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from functools import partial
from statistics import median

from benchmarks import llama_cpp
from benchmarks.suites import smollm2
from benchmarks.workspace import Workspace
from coreml_model_kit.jobs.benchmark import timed
from llm_coreml import Pipeline

# Tokens to match, and tokens to copy. The last is its default.
_SETTINGS = ((1, 4), (1, 8), (2, 8), (2, 16), (3, 16), (12, 48))
_PLAIN = (0, 0)
_ROUNDS = 3
_GOALS = {"llama.cpp Q8_0": 0.5, "the same, with its best n-gram setting": 0.9}


def table(
    workspace: Workspace, size: str, pipeline: Pipeline, prompts: Sequence[str], most: int
) -> str:
    """Each side's time is for each token of its own replies, the prompts' time included."""
    library, _ = llama_cpp.load_library()
    path, stops = smollm2.gguf(workspace, size, "Q8_0"), pipeline._generator.stop_ids
    ids = [pipeline.prompt_ids([{"role": "user", "content": each}]) for each in prompts]

    def ours() -> int:
        replies = []
        for prompt in prompts:
            pipeline.reset()
            replies.append(pipeline.chat(prompt, temperature=0, max_tokens=most))
        return sum(reply.tokens for reply in replies)

    def theirs(settings: llama_cpp.Settings, rule: tuple[int, int]) -> float:
        with closing(llama_cpp.LlamaCpp(library, path, workspace.threads, settings)) as decoder:
            decoder.logits(ids[0], 0, last_only=True)  # so that its weights are in memory
            reply = partial(_reply, decoder, stops, most, rule)
            return _per_token(lambda: sum(map(len, map(reply, ids))))

    settings = min(llama_cpp.SETTINGS, key=lambda each: theirs(each, _PLAIN))
    rule = min(_SETTINGS, key=partial(theirs, settings))
    shares = []
    for _ in range(_ROUNDS):  # in turns, since a shared host's speed drifts
        plain, seconds, guessing = (
            theirs(settings, _PLAIN),
            _per_token(ours),
            theirs(settings, rule),
        )
        shares.append((seconds / plain, seconds / guessing))
    lines = ["| Proofreading at 8 bits, beside | Share of its time | Goal |", "|---|---|---|"]
    for (peer, goal), found in zip(_GOALS.items(), zip(*shares, strict=True), strict=True):
        lines.append(
            f"| {peer} | {median(found):.2f} ({min(found):.2f}-{max(found):.2f}) | {goal} |"
        )
    return "\n".join([*lines, "", f"That setting matches {rule[0]} tokens and copies {rule[1]}."])


def _per_token(job: Callable[[], int]) -> float:
    tokens, seconds = timed(job)
    return seconds / tokens


def _reply(
    decoder: llama_cpp.LlamaCpp,
    stops: Collection[int],
    most: int,
    rule: tuple[int, int],
    prompt: list[int],
) -> list[int]:
    ids = [*prompt, int(decoder.logits(prompt, 0, last_only=True).argmax())]
    while ids[-1] not in stops and len(ids) - len(prompt) < most:
        guesses = _copied(ids, *rule)
        chosen = decoder.logits([ids[-1], *guesses], len(ids) - 1).argmax(-1).tolist()
        for token, guess in zip(chosen, [*guesses, None], strict=True):
            ids.append(token)
            if token != guess or token in stops:
                break
    return [token for token in ids[len(prompt) :] if token not in stops]


def _copied(ids: list[int], matched: int, copied: int) -> list[int]:
    """What followed the latest earlier run of the last `matched` tokens."""
    for end in range(len(ids) - 1, matched - 1, -1) if matched else ():
        if ids[end - matched : end] == ids[-matched:]:
            return ids[end : end + copied]
    return []
