import dataclasses
import hashlib
import json

import numpy as np
import pytest
from vector_checks import assert_sound, failed_steps, miswrite

from coreml_model_kit.runtime import Host
from gemma_ru_coreml import vectors
from gemma_ru_coreml.runtime import edits, prompt, words


def test_the_vectors_are_sound(toy):
    assert_sound(toy, vectors, "gemma-ru")


@pytest.mark.parametrize(
    ("step", "function", "right", "wrong"),
    [
        ("chat_prompt", prompt.chat_ids, "content.strip()", "content"),
        (
            "chat_prompt",
            prompt.chat_ids,
            "turn = tokenizer.encode",
            "turn = tokenizer.encode_marked",
        ),
        ("request", prompt.as_shown, "compose(sentence)", "sentence"),
        ("words", words.plain, ".translate(_SOFT_HYPHEN_AND_STRESS)", ""),
        ("edit_filter", edits.filter_edits, "offset = sentence.start", "offset = 0"),
        ("edit_filter", edits.filter_edits, "_REPLACEMENT.fullmatch(change.replacement)", "True"),
        ("edit_filter", edits.filter_edits, "run and all(", "run and bool("),
        ("edit_filter", edits.filter_edits, "/ 2:", "* 2:"),
    ],
)
def test_they_fail_a_host_that_is_wrong(toy, monkeypatch, step, function, right, wrong):
    miswrite(monkeypatch, function, right, wrong)
    assert step in failed_steps(toy, vectors)


@pytest.mark.parametrize(
    ("step", "change"),
    [
        ("inputs", {"windows": {"mask_full": None, "mask_sliding": 33}}),
        ("inputs", {"mask_value": -65504}),
        ("logit_cap", {"logit_cap": 50}),
        ("calls", {"min_prefill": 1}),
    ],
)
def test_they_fail_a_host_that_misreads_the_config(toy, monkeypatch, step, change):
    read = Host.of
    monkeypatch.setattr(Host, "of", lambda *given: dataclasses.replace(read(*given), **change))
    assert step in failed_steps(toy, vectors)


def test_a_tensor_is_what_the_page_says_to_make_of_the_files(toy):
    case = json.loads((toy / "test_vectors.json").read_bytes())["inputs"][1]
    (id,), position = case["input"]["ids"], case["input"]["position"]
    tensors = {each["name"]: each for each in case["expected"]["tensors"]}
    table = toy / "pruned_vocab/sidecars/embed_tokens_q8.bin"
    scales = np.fromfile(table.with_name("embed_tokens_scales.bin"), "<f2").astype(np.float32)
    rows = np.fromfile(table, np.int8).reshape(len(scales), -1)
    rope = (toy / "sidecars/sin_full.npy").read_bytes()
    width = tensors["sin_full"]["shape"][-1]
    made = {
        "token_embedding": rows[id] * scales[id],
        "sin_full": np.frombuffer(rope[-128 * width * 2 :], "<f2").reshape(128, width)[position],
        "mask_sliding": np.where(np.arange(128) > position - 32, 0, -10_000),
    }
    for name, values in made.items():
        tensor, values = tensors[name], values.astype("<f2") + np.float16(0)
        assert hashlib.sha256(values.tobytes()).hexdigest() == tensor["sha256"], name
        start = np.repeat(tensor["values"], tensor["counts"])
        np.testing.assert_allclose(values[: len(start)].astype(float), start, atol=1e-6)
