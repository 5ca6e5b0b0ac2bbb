import numpy as np
import pytest

from coreml_model_kit.runtime.sampling import Sampler, seeded
from mlprogram import Error, InputError


def test_distributions_match_transformers():
    torch = pytest.importorskip("torch")
    from transformers.generation import logits_process as theirs

    logits, history = np.random.default_rng(0).normal(0, 2, 200), [3, 3, 50, 7, 199]
    scores = torch.tensor(logits[None])
    for step in (
        theirs.RepetitionPenaltyLogitsProcessor(1.3),
        theirs.TemperatureLogitsWarper(0.7),
        theirs.TopKLogitsWarper(40),
        theirs.TopPLogitsWarper(0.9),
    ):
        scores = step(torch.tensor([history]), scores)
    sampler = Sampler(temperature=0.7, top_k=40, top_p=0.9, repetition_penalty=1.3)
    ids, probabilities = sampler.distribution(logits, history)
    np.testing.assert_allclose(np.bincount(ids, probabilities, 200), scores.softmax(-1)[0])


def test_a_draw_is_one_uniform_against_the_sorted_probabilities():
    logits, random = np.log([0.2, 0.5, 0.3]), seeded(5)
    uniforms = np.random.default_rng(5).random(50)
    expected = [1 if u < 0.5 else 2 if u < 0.8 else 0 for u in uniforms]
    assert [Sampler().draw(logits, random) for _ in uniforms] == expected


def test_exactly_k_stay_and_ties_go_to_the_lower_id():
    ids, _ = Sampler(top_k=3).distribution(np.array([1.0, 2, 1, 1, 2]))
    assert ids.tolist() == [1, 4, 0]


def test_greedy_applies_the_penalty_and_draws_nothing():
    random = seeded(0)
    assert Sampler(temperature=0, repetition_penalty=2).draw(np.array([3.0, 2]), random, {0}) == 1
    assert random.random() == seeded(0).random()


def test_a_banned_id_is_never_a_candidate():
    assert Sampler().distribution(np.array([0, -np.inf, 1]))[0].tolist() == [2, 0]


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_logits_that_are_not_finite_are_an_error(value):
    with pytest.raises(Error, match="NaN or infinite"):
        Sampler().draw(np.array([0, value]), seeded(0))


@pytest.mark.parametrize(
    "option",
    [{"temperature": -1}, {"temperature": np.nan}, {"top_k": -1}, {"top_p": 0}, {"top_p": 1.5}],
)
def test_options_out_of_range_are_named(option):
    with pytest.raises(InputError, match=next(iter(option))):
        Sampler(**option)


def test_a_whole_vocabulary_is_ordered_by_score_and_then_by_id():
    logits = np.random.default_rng(0).integers(-9, 9, 5000).astype(np.float32)
    ids, _ = Sampler(temperature=100).distribution(logits)
    assert ids.tolist() == sorted(range(5000), key=lambda id: -logits[id])
