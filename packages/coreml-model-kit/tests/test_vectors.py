import hashlib
import json

import numpy as np
import pytest
import torch
from transformers import (
    LogitsProcessorList,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from coreml_model_kit.jobs import Vector, sample_vectors, summarize
from coreml_model_kit.jobs.vectors.file import format_vectors
from coreml_model_kit.runtime import Sampler

ORDER = ("penalty", "temperature", "top_k", "top_p")


def by_transformers(case, order=ORDER):
    """Each id's probability."""
    processors = {
        "penalty": RepetitionPenaltyLogitsProcessor(float(case["repetition_penalty"])),
        "temperature": TemperatureLogitsWarper(float(case["temperature"] or 1e-3)),
        "top_k": TopKLogitsWarper(case["top_k"] or 99),
        "top_p": TopPLogitsWarper(case["top_p"]),
    }
    history = torch.tensor([case["history"]], dtype=torch.long)
    # It keeps every tie, so ties are broken for it.
    logits = torch.tensor([case["logits"]], dtype=torch.float64) - 1e-9 * torch.arange(8)
    return LogitsProcessorList(map(processors.get, order))(history, logits).softmax(-1)[0].numpy()


def agrees(order):
    return all(
        np.allclose(
            by_transformers(given, order)[expected["candidates"]], expected["probabilities"]
        )
        for _, given, expected in sample_vectors(Sampler(top_k=5, repetition_penalty=1.1))
    )


def test_the_sampling_vectors_are_transformers_results():
    assert agrees(ORDER)


@pytest.mark.parametrize(
    "order",
    [
        *(tuple(step for step in ORDER if step != skipped) for skipped in ORDER),
        ("penalty", "top_k", "top_p", "temperature"),
        ("penalty", "temperature", "top_p", "top_k"),
    ],
)
def test_they_fail_a_sampler_that_skips_a_step_or_has_another_order(order):
    assert not agrees(order)


def test_a_tensor_is_hashed_in_its_dtype_and_without_negative_zeros():
    (found,) = summarize({"mask": np.float32([[-0.0, 0.0, -1e-9, -2.0]])})
    assert found["sha256"] == hashlib.sha256(bytes([0, 0, 0, 0, 0, 0, 0, 0xC0])).hexdigest()
    assert (list(found["values"]), list(found["counts"])) == ([0, -2], [3, 1])


def test_the_file_hides_no_character_and_has_no_null_or_nan():
    text = "e\u0301\uee00\xa0\U000e0001 я"
    written = format_vectors(
        {"a": [Vector("n", {"text": text, "gone": None}, {"x": 1 / 3})], "b": []}
    )
    assert r"e\u0301\uee00\u00a0\udb40\udc01 я" in written
    assert json.loads(written)["a"] == [
        {"name": "n", "input": {"text": text}, "expected": {"x": 0.333333}}
    ]
    assert "b" not in json.loads(written)
    with pytest.raises(ValueError, match="JSON"):
        format_vectors({"a": [Vector("n", {}, {"x": np.nan})]})
