"""The saved packages against transformers, called as apps call them."""

import numpy as np
import pytest
from hypothesis import given, strategies as st
from zenz_support import CONTEXT, VOCABULARY, random_ids, upstream_logits

from bundle_spec import Session
from mlprogram import InputError
from zenz_coreml.runtime.scorer import open_scorer

# Logits reach about 8, where fp16 steps by 0.008.
TOLERANCE = 0.02
IDS = random_ids(CONTEXT)


def load(bundle, graph="stateful-fp16", engine="numpy"):
    return Session(bundle, engine=engine).model(graph)


def call(model, state, ids, mask):
    inputs = {"input_ids": np.int32([ids]), "attention_mask": np.int32([mask])}
    return model.predict(inputs, state=state)["logits"][0]


def wide_mask(ones, width=128):
    return [1] * ones + [0] * (width - ones)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=TOLERANCE)


@pytest.fixture(scope="module")
def expected(random):
    return upstream_logits(random.model, IDS)


def test_the_signatures_are_the_published_ones_with_every_row_and_a_longer_mask(random):
    signature = load(random.bundle).signature
    assert {name: (f.dtype, f.ranges) for name, f in signature.inputs.items()} == {
        "input_ids": ("int32", ((1, 1), (1, CONTEXT))),
        "attention_mask": ("int32", ((1, 1), (1, CONTEXT + 1))),
    }
    assert {name: f.dtype for name, f in signature.outputs.items()} == {"logits": "float16"}
    assert {name: f.shape for name, f in signature.states.items()} == {
        "keyCache": (2, 1, 3, CONTEXT, 8),
        "valueCache": (2, 1, 3, CONTEXT, 8),
        "pastLen": (1,),
    }


@pytest.mark.parametrize("length", [1, 7, CONTEXT])
def test_stateless_matches_transformers(random, expected, length):
    outputs = load(random.bundle, "stateless-fp16").predict({"input_ids": np.int32([IDS[:length]])})
    assert_close(outputs["logits"], expected[None, :length])


@pytest.mark.parametrize("engine", ["numpy", "auto"])
def test_the_benchmark_apps_calls(random, expected, engine):
    """A warm-up on a spare state, the whole prompt, then steps with a mask one wide."""
    model = load(random.bundle, engine=engine)
    call(model, model.make_state(), [0], [1])
    state = model.make_state()
    rows = [call(model, state, IDS[:20], [1] * 20)]
    rows += [call(model, state, [token], [1]) for token in IDS[20:128]]
    tolerance = 0.2 if model.engine == "coreml" else TOLERANCE
    np.testing.assert_allclose(np.concatenate(rows), expected[:128], atol=tolerance)
    assert state.read_state("pastLen").tolist() == [128]


@pytest.mark.parametrize("shapes", ["range", "fixed"])
def test_the_input_method_ports_calls(random, fixed, expected, shapes):
    """One token a call, with a mask 128 wide whose ones count the sequence."""
    model = load(fixed if shapes == "fixed" else random.bundle)
    state = model.make_state()
    rows = [call(model, state, [IDS[n]], wide_mask(n + 1)) for n in range(128)]
    assert_close(np.concatenate(rows), expected[:128])


def test_fixed_shapes_give_the_plain_form(fixed):
    signature = load(fixed).signature
    assert {name: (f.shape, f.ranges) for name, f in signature.inputs.items()} == {
        "input_ids": ((1, 1), ()),
        "attention_mask": ((1, 128), ()),
    }
    assert set(signature.states) == {"keyCache", "valueCache"}


@pytest.mark.parametrize("kept", [0, 1, 50])
def test_rewinding_equals_starting_afresh(random, kept):
    model = load(random.bundle)
    used, fresh = model.make_state(), model.make_state()
    call(model, used, IDS, [1] * CONTEXT)
    if kept:
        call(model, fresh, IDS[:kept], [1] * kept)
    other = random_ids(5, seed=1)
    rewound = call(model, used, other, wide_mask(kept + 5))
    np.testing.assert_allclose(rewound, call(model, fresh, other, [1] * 5), atol=0.01)
    # pastLen follows the rewind, so a narrow mask goes on from there.
    step = call(model, used, [9], [1])
    assert_close(step, upstream_logits(random.model, [*IDS[:kept], *other, 9])[-1:])


def test_a_call_as_long_as_the_context_can_rewind_too(random, expected):
    model = load(random.bundle)
    state = model.make_state()
    call(model, state, [5, 6, 7], [1, 1, 1])
    assert_close(call(model, state, IDS, wide_mask(CONTEXT, CONTEXT + 1)), expected)


@pytest.mark.parametrize("cache", ["keyCache", "valueCache"])
def test_the_cache_is_read(random, expected, cache):
    model = load(random.bundle)
    state = model.make_state()
    call(model, state, IDS[:20], [1] * 20)
    state.write_state(cache, 0 * state.read_state(cache))
    assert np.abs(call(model, state, IDS[20:21], [1]) - expected[20]).max() > 10 * TOLERANCE


def test_a_call_past_the_context_is_refused_and_changes_nothing(random, expected):
    model = load(random.bundle)
    state = model.make_state()
    call(model, state, IDS[:-1], [1] * (CONTEXT - 1))
    with pytest.raises(InputError):
        call(model, state, [1, 2], [1, 1])
    assert_close(call(model, state, IDS[-1:], [1]), expected[-1:])


@pytest.fixture(scope="module")
def scorers(random, fixed):
    models = [load(random.bundle, "stateless-fp16"), load(random.bundle), load(fixed)]
    return [open_scorer(model) for model in models]


@given(
    edits=st.lists(
        st.tuples(st.integers(0, 8), st.integers(0, VOCABULARY - 1), st.integers(0, 8)), max_size=4
    )
)
def test_cached_decoding_equals_stateless_decoding_after_any_edits(scorers, edits):
    stateless, *cached = scorers
    ids = IDS[:6]
    for kept, token, first in edits:
        ids = [*ids[:kept], token]
        first = min(first, len(ids) - 1)
        for scorer in cached:
            assert_close(scorer.logits(ids, first), stateless.logits(ids, first))
