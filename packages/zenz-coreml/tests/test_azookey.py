"""What azooKey's Core ML port opens and sends. A change here breaks it."""

import json

import numpy as np
import torch

import mlprogram

ROOM = 128  # its mask's width, whatever the bundle's context


def test_it_finds_a_tokenizer_that_swift_transformers_loads(toy):
    folder = toy / "tokenizer"
    assert json.loads((folder / "tokenizer.json").read_bytes())["model"]["type"] == "BPE"
    assert (
        json.loads((folder / "tokenizer_config.json").read_bytes())["tokenizer_class"]
        == "GPT2Tokenizer"
    )


def test_its_calls_of_one_token_under_a_padded_mask_give_transformers_logits(random):
    ids = np.random.default_rng(0).integers(256, size=(1, 9), dtype=np.int32)
    expected = random.model(torch.tensor(ids)).logits.detach().numpy()
    model = mlprogram.load(
        random.bundle / "Artifacts/stateful/zenz-stateful-8bit.mlpackage", engine="numpy"
    )
    assert {each.dtype for each in model.signature.inputs.values()} == {"int32"}
    assert model.signature.outputs["logits"].dtype in ("float16", "float32")
    state = model.make_state()
    for position in range(ids.shape[1]):
        mask = np.int32([np.arange(ROOM) <= position])
        found = model.predict({"input_ids": ids[:, [position]], "attention_mask": mask}, state)
        np.testing.assert_allclose(
            found["logits"], expected[:, [position]], atol=0.05 * np.abs(expected).max()
        )
