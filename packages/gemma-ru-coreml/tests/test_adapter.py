"""Adapters made by peft, and our merge against its own."""

import copy
import json
import shutil

import numpy as np
import peft
import pytest
import torch
from gemma_support import change_json
from safetensors.numpy import load_file, save_file

import gemma_ru_coreml
from bundle_spec.spec.manifest import read_manifest
from coreml_model_kit.errors import CheckpointError
from gemma_ru_coreml import contract
from gemma_ru_coreml.cli import app
from gemma_ru_coreml.converter.config import Config
from gemma_ru_coreml.reference import Reference

LAYER = "base_model.model.model.layers"
PATTERNS = {"rank_pattern": {"up_proj": 2}, "alpha_pattern": {r"layers\.1\..*": 3}}
SAVED = {"modules_to_save": ["embed_tokens", "lm_head", "input_layernorm"]}


def make_adapter(model, folder, *, whole=False, **options):
    """Saves a random adapter, and returns the text model and its head as peft merges them."""
    owner = copy.deepcopy(model)
    if whole:  # the paths of Gemma4ForConditionalGeneration
        owner.model = torch.nn.ModuleDict({"language_model": owner.model})
        owner.get_input_embeddings = lambda: owner.model["language_model"].embed_tokens
    torch.manual_seed(0)
    options = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | options
    tuned = peft.get_peft_model(owner, peft.LoraConfig(**options))
    for parameter in tuned.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    tuned.save_pretrained(folder, save_embedding_layers=False)
    merged = tuned.merge_and_unload()
    if whole:
        merged.model = merged.model["language_model"]
    return merged


def open_weights(checkpoint, adapter):
    return Config.read(checkpoint).open_weights(checkpoint, adapter)


@pytest.fixture(scope="module")
def plain(random, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    make_adapter(random.model, folder, target_modules=["q_proj"])
    return folder


@pytest.fixture
def adapter(plain, tmp_path):
    return shutil.copytree(plain, tmp_path / "adapter")


def add_tensors(folder, tensors):
    path = folder / "adapter_model.safetensors"
    save_file({n: t for n, t in (load_file(path) | tensors).items() if t is not None}, path)


@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_rslora": True, "whole": True},
        {"use_dora": True},
        {"use_dora": True, "use_rslora": True, "whole": True, **PATTERNS},
        {"target_modules": r".*layers\.\d+\.self_attn\.(q|v)_proj", **SAVED},
    ],
    ids=["plain", "rslora", "dora", "patterns", "modules_to_save"],
)
def test_the_merge_and_the_reference_agree_with_peft(random, tmp_path, options):
    merged = make_adapter(random.model, tmp_path, **options)
    weights, before = open_weights(random.checkpoint, tmp_path), random.model.state_dict()
    changed = 0
    for key, expected in merged.state_dict().items():
        np.testing.assert_allclose(weights.read(contract.text_name(key)), expected, atol=1e-5)
        changed += not torch.equal(expected, before[key])
    assert changed >= 16

    ids = list(range(500, 512))
    found = Reference(random.checkpoint, np.arange(1100), tmp_path).run(ids).logits
    with torch.inference_mode():
        np.testing.assert_allclose(found, merged(torch.tensor([ids])).logits[0], atol=2e-3)


def test_pairs_that_text_never_passes_through_are_skipped_with_a_notice(random, adapter, caplog):
    paths = [f"{LAYER}.9.self_attn.k_proj", "base_model.model.model.vision_tower.q_proj"]
    add_tensors(adapter, {f"{path}.lora_A.weight": np.ones((4, 64), np.float32) for path in paths})
    open_weights(random.checkpoint, adapter)
    assert "Skipped 2 adapter tensors" in caplog.text


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        (f"{LAYER}.10.mlp.up_proj.lora_A.weight", np.ones((4, 64)), "unexpected tensor .*10.mlp"),
        (
            f"{LAYER}.0.self_attn.q_proj.lora_magnitude_vector",
            np.ones(64),
            "unexpected .*magnitude",
        ),
        ("base_model.model.model.embed_tokens.lora_embedding_A", np.ones(4), "its embeddings"),
        (f"{LAYER}.0.self_attn.q_proj.lora_B.weight", None, "lacks the tensor .*lora_B"),
        (f"{LAYER}.0.self_attn.q_proj.lora_B.weight", np.ones((9, 4)), r"shape \[64, 4\]"),
    ],
)
def test_a_tensor_that_is_unused_or_missing_is_an_error(random, adapter, key, value, message):
    add_tensors(adapter, {key: value})
    with pytest.raises(CheckpointError, match=message):
        open_weights(random.checkpoint, adapter)


@pytest.mark.parametrize(
    "setting",
    [{"peft_type": "IA3"}, {"lora_bias": True}, {"init_lora_weights": "pissa"}, {"r": None}],
)
def test_a_variant_that_is_not_implemented_is_refused(random, adapter, setting):
    change_json(adapter / "adapter_config.json", lambda config: config.update(setting))
    with pytest.raises(CheckpointError, match=rf"adapter_config.json: .*\b{next(iter(setting))}\b"):
        open_weights(random.checkpoint, adapter)


def test_training_teaches_the_stand_in_a_new_word_under_a_new_prompt(pipeline, run_cli, tmp_path):
    typed, corrected = "Кошка купила пирок.", "Кошка купила пирог."
    files = {"typed": typed, "corrected": corrected, "prompt": "Исправь: «{text}»"}
    for name, text in files.items():
        (tmp_path / name).write_text(f"{text}\r\n", "utf-16")
    trained = run_cli(
        app,
        "train",
        "--held-out",
        0,
        *(str(tmp_path / name) for name in ("typed", "corrected")),
        *("--prompt-file", str(tmp_path / "prompt"), "--out", str(tmp_path / "lora")),
        *("--stand-in", "--epochs", "30", "--learning-rate", "0.005"),
    )
    assert trained.code == 0, trained
    bundle = gemma_ru_coreml.build(
        tmp_path / "bundle",
        stand_in=True,
        adapter=tmp_path / "lora",
        compression="none",
        context=64,
        prefill_chunks="stateful",
        wide=False,
    )
    assert pipeline.proofread(typed).text != corrected
    assert gemma_ru_coreml.Pipeline(bundle, engine="numpy").proofread(typed).text == corrected

    config = json.loads((bundle / contract.CONFIG).read_bytes())
    # The build was given no prompt, so this is the adapter's own.
    assert (config["adapter"], config["proofreading"]["prompt"]) == ("lora", files["prompt"])
    assert "not fine-tuned" not in read_manifest(bundle)["description"]
    result = gemma_ru_coreml.verify(bundle, positions=4, engine="numpy", record=False)
    assert result.passed
    assert result.comparisons[0]["reference"].endswith("with peft")


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("chat_template.jinja", "### user: {{ messages[0].content }}", "template writes '### user"),
        ("tokenizer_config.json", '{"eos_token": "</s>"}', "its end token is </s>"),
    ],
)
def test_one_that_was_trained_on_another_format_is_refused(random, adapter, name, text, cause):
    (adapter / name).write_text(text)
    with pytest.raises(CheckpointError, match=cause):
        gemma_ru_coreml.build(
            adapter / "out", checkpoint=random.checkpoint, adapter=adapter, context=32
        )
