"""The saved packages against transformers in fp32."""

import shutil

import numpy as np
import pytest
from gemma_support import BLOCK, CONTEXT, WINDOW, change_json, open_decoder, upstream_logits

from bundle_spec import Session
from bundle_spec.metrics import cosine
from gemma_ru_coreml import contract
from gemma_ru_coreml.verify import HIDDEN_THRESHOLDS
from mlprogram import InputError
from mlprogram.engines import uses_core_ml

MATCH = 0.9999
# With its keys and values rounded to fp16, upstream itself is at 0.99985 at position 25.
WORST_POSITION = 0.9995
AROUND = [border + step for border in (WINDOW, 2 * WINDOW, BLOCK) for step in (-1, 0, 1, 2)]


@pytest.fixture(scope="module")
def text(random):
    """Ids of the bundle, and upstream's logits for them, cut down to the kept tokens."""
    kept = np.load(random.bundle / contract.NEW_TO_OLD)
    ids = np.random.default_rng(0).integers(len(kept), size=CONTEXT)
    assert (kept[ids] != ids).any()
    return ids.tolist(), upstream_logits(random.model, kept[ids])[:, kept]


@pytest.fixture(scope="module")
def decoders(random):
    return {mode: open_decoder(random.bundle, mode) for mode in ("never", "always", "auto")}


@pytest.mark.parametrize("engine", ["numpy", "numpy-fp16", "auto"])
def test_single_steps_match_at_every_position(random, text, engine):
    (ids, expected), decoder = text, open_decoder(random.bundle, "never", engine)
    found = np.stack([decoder.logits(ids[: position + 1]) for position in range(CONTEXT)])
    in_fp16 = engine == "numpy-fp16" or uses_core_ml(engine)
    overall, worst = HIDDEN_THRESHOLDS["rounded"] if in_fp16 else (MATCH, WORST_POSITION)
    assert cosine(found, expected) > overall
    assert min(map(cosine, found, expected)) > worst
    # The cosine does not see a scale.
    np.testing.assert_allclose(found, expected, atol=0.5 if in_fp16 else 0.1)


@pytest.mark.parametrize("length", [1, 2, *AROUND, 2 * BLOCK + 1, CONTEXT])
def test_a_prefilled_prompt_matches_and_so_do_the_steps_after_it(decoders, text, length):
    """https://github.com/lablup/mlxcel/issues/401: keys were lost past one window."""
    (ids, expected), decoder = text, decoders["always"]
    decoder.reset()
    ends = range(length, min(length + 2, CONTEXT) + 1)
    found = np.stack([decoder.logits(ids[:end]) for end in ends])
    assert cosine(found, expected[length - 1 : ends[-1]]) > MATCH


@pytest.mark.parametrize("mode", ["never", "always", "auto"])
def test_a_rewind_leaves_no_trace_of_the_other_text(decoders, text, mode):
    (ids, expected), decoder = text, decoders[mode]
    decoder.reset()
    decoder.logits(ids[:5] + ids[:25])
    before = decoder.computed_tokens
    assert cosine(decoder.logits(ids[:20]), expected[19]) > MATCH
    assert decoder.computed_tokens - before == 15


def test_prefill_goes_on_from_steps_up_to_the_end_of_the_context(decoders, text):
    (ids, expected), decoder = text, decoders["always"]
    decoder.reset()
    for end in range(CONTEXT - 9, CONTEXT - 5):
        decoder.logits(ids[:end])
    assert cosine(decoder.logits(ids), expected[-1]) > MATCH
    with pytest.raises(InputError, match=f"at most {CONTEXT} tokens"):
        decoder.logits([*ids, 5])


def test_a_window_that_is_off_by_one_does_not_match(random, text, tmp_path):
    (ids, expected), bundle = text, shutil.copytree(random.bundle, tmp_path / "bundle")
    change_json(bundle / contract.CONFIG, lambda c: c.update(sliding_window=WINDOW + 1))
    decoder = open_decoder(bundle, "always")
    assert cosine(decoder.logits(ids[:WINDOW]), expected[WINDOW - 1]) > MATCH
    assert cosine(decoder.logits(ids[: WINDOW + 1]), expected[WINDOW]) < WORST_POSITION


def test_hundreds_of_calls_on_one_state_give_the_same_logits(compressed):
    """https://github.com/apple/coremltools/issues/2716: on a Mac, the 200th call has crashed."""
    decoder, ids = open_decoder(compressed, "never", "auto"), list(range(500, 500 + CONTEXT))
    first = decoder.logits(ids)
    for _ in range(6):
        decoder.cache([])
        assert np.array_equal(decoder.logits(ids), first)
    assert decoder.computed_tokens == 7 * CONTEXT


def test_upstream_gives_the_same_logits_with_its_cache(random):
    """https://github.com/huggingface/transformers/issues/45242: it once did not."""
    import torch

    ids, cache, rows = list(range(500, 520)), None, []
    with torch.inference_mode():
        for id in ids:
            outputs = random.model(torch.tensor([[id]]), cache=cache, use_cache=True)
            cache = outputs.cache
            rows.append(outputs.logits[0, 0].numpy())
    np.testing.assert_allclose(rows, upstream_logits(random.model, ids), atol=1e-3)


def test_only_chunks_that_own_a_cache_have_state_and_prefill_has_the_same(random):
    graphs = Session(random.bundle).manifest["graphs"]
    states = {name: graph["functions"]["main"]["states"] for name, graph in graphs.items()}
    shapes = {name: state["shape"] for name, state in states["decode1"].items()}
    assert shapes == {"kv_cache_sliding": [4, 1, 40, 16], "kv_cache_full": [2, 1, 40, 32]}
    assert [len(states[f"decode{n}"]) for n in (1, 2, 3, 4)] == [2, 2, 0, 0]
    assert all(states[f"decode{n}"] == states[f"prefill{n}"] for n in (1, 2, 3, 4))


def test_a_prompt_runs_only_the_chunks_with_state(random, tmp_path):
    unneeded = shutil.ignore_patterns("*_dec[34]_*", "*_pre[34]_*", "lmhead")
    bundle = shutil.copytree(random.bundle, tmp_path / "bundle", ignore=unneeded)
    for mode in ("never", "always"):
        decoder = open_decoder(bundle, mode)
        decoder.cache(list(range(14)))
        assert decoder.computed_tokens == 14
