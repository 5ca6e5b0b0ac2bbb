"""A decoder that serves many clients gives the logits of one that serves a single client."""

import numpy as np
import pytest

from bundle_spec import Session
from gemma_ru_coreml.runtime.bundle import open_decoder as open_gemma
from llm_coreml.runtime.bundle import open_decoder as open_llm

OPEN = {"llm": open_llm, "gemma": open_gemma}


@pytest.mark.parametrize("model", OPEN)
def test_interleaved_and_abandoned_sequences_spoil_no_cache(bundles, model):
    def check_cancelled():
        if random.random() < 0.05:
            raise InterruptedError

    random = np.random.default_rng(0)
    shared, fresh = (OPEN[model](Session(bundles / model, engine="numpy"), "always") for _ in "ab")
    shared.share(check_cancelled)
    chats = random.integers(200, size=(3, min(shared.context, 200))).tolist()
    asked = abandoned = 0
    for _ in range(24):
        ids = chats[random.integers(3)][: random.integers(1, len(chats[0]))]
        try:
            logits = shared.logits(ids)
        except InterruptedError:
            abandoned += 1
            continue
        fresh.reset()
        np.testing.assert_allclose(
            logits, expected := fresh.logits(ids), atol=0.01 * expected.std()
        )
        asked += len(ids)
    assert abandoned > 1
    assert shared.computed_tokens < asked / 2


def test_the_spare_caches_are_bounded(bundles):
    decoder = open_llm(Session(bundles / "llm", engine="numpy"))
    decoder.share(lambda: None)
    for first, length in [*((n, 40) for n in range(6)), *((n, 400) for n in range(6, 10))]:
        decoder.logits([first] * length)
        kept = [len(spare.ids) for spare in decoder._prefixes._saved]
        assert (len(kept) <= 4, sum(kept) <= 2 * decoder.context) == (True, True)
    assert kept == [400, 400]
