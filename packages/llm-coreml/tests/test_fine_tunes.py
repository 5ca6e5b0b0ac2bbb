"""A fine-tune keeps its own template, tokenizer and end tokens, and `verify` holds it to them."""

import copy
import json
import shutil

import numpy as np
import pytest
from bundle_edits import contents, load, put, rules
from llm_support import BLOCK, CONTEXTS, build, change_json, write_checkpoint

import bundle_spec
import llm_coreml
from bundle_spec.spec.digests import is_verified
from coreml_model_kit.errors import CheckpointError
from llm_coreml.cli import app

TEMPLATE = "{% for m in messages %}### {{ m.role }}: {{ m.content }}\n{% endfor %}### assistant:"
SIZES = {"bits": 16, "context": CONTEXTS, "prefill_length": BLOCK}


@pytest.fixture(scope="module")
def saved(random, tmp_path_factory):
    """As Trainer leaves it: the adapter, and beside it the tokenizer that it was trained with."""
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    folder = tmp_path_factory.mktemp("tuned") / "lora"
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(copy.deepcopy(random.model), config).save_pretrained(folder)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(random.checkpoint)
    tokenizer.add_special_tokens({"eos_token": "<|end|>"})
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def adapter(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "lora")


def failed(bundle):
    result = llm_coreml.verify(bundle, positions=8, engine="numpy")
    return [row["subject"] for row in result.comparisons if not row["passed"]]


def test_the_adapters_template_tokenizer_end_token_and_base_are_used(random, adapter, tmp_path):
    bundle = llm_coreml.build(tmp_path / "out", adapter=adapter, **SIZES)
    pipeline, config = llm_coreml.Pipeline(bundle), load(bundle, "model_config.json")
    assert pipeline.prompt_ids("Hi") == pipeline.encode("### user: Hi\n### assistant:")
    assert (config["stop_token_ids"], load(bundle)["name"]) == ([262, 257], "checkpoint-lora")
    assert failed(bundle) == []

    # The same with the base's files, as an earlier release built it.
    shutil.copytree(random.bundle / "tokenizer", bundle / "tokenizer", dirs_exist_ok=True)
    put(bundle, "/stop_token_ids", [257], "model_config.json")
    bundle_spec.init(bundle)
    assert failed(bundle) == ["tokenizer", "config"]


@pytest.mark.parametrize("has", ["only a template", "a template in its settings", "no template"])
def test_what_the_adapter_lacks_comes_from_the_checkpoint(adapter, tmp_path, has):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (adapter / name).unlink()
    if has != "only a template":
        (adapter / "chat_template.jinja").unlink()
    if has == "a template in its settings":
        (adapter / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    bundle = llm_coreml.build(tmp_path / "out", adapter=adapter, **SIZES)
    is_own = (bundle / "tokenizer/chat_template.jinja").read_text() == TEMPLATE
    assert (is_own, failed(bundle)) == (has != "no template", [])


def test_what_cannot_be_honoured_is_refused(adapter, tmp_path):
    (adapter / "tokenizer.json").unlink()
    with pytest.raises(CheckpointError, match=r"has <\|end\|>, which the checkpoint's lacks"):
        llm_coreml.build(tmp_path / "out", adapter=adapter, **SIZES)
    change_json(adapter / "adapter_config.json", base_model_name_or_path="/gone/my/base")
    with pytest.raises(CheckpointError, match=r"trained on /gone/my/base.*--checkpoint"):
        llm_coreml.build(tmp_path / "out", adapter=adapter, **SIZES)


def test_nothing_in_the_bundle_comes_from_the_text_that_it_was_verified_on(random, tmp_path):
    (letter := tmp_path / "letter.txt").write_text("Dear Bob, the merger with")
    plain, on_letter = (shutil.copytree(random.bundle, tmp_path / name) for name in "ab")
    llm_coreml.verify(plain, positions=8)
    result = llm_coreml.verify(on_letter, positions=8, text=letter)
    assert "your text: steps" in [row["subject"] for row in result.comparisons]
    assert (contents(on_letter), is_verified(load(on_letter))) == (contents(plain), True)


@pytest.mark.parametrize("engine", ["auto", "numpy", "numpy-fp16"])
def test_an_overflow_ends_in_its_op_its_fix_and_a_bundle_that_is_not_verified(
    toy, tmp_path, run_cli, engine
):
    bundle, report = shutil.copytree(toy, tmp_path / "toy"), tmp_path / "r.html"
    assert llm_coreml.verify(bundle, positions=8).passed
    np.save(path := bundle / "sidecars/cos_full.npy", np.load(path) * np.float16(30_000))
    bundle_spec.init(bundle)
    options = ["--report", report] if engine == "numpy-fp16" else []
    result = run_cli(app, "verify", bundle, "--positions", 8, "--engine", engine, *options)
    assert (result.code, "verification-failed" in rules(bundle_spec.validate(bundle))) == (1, True)
    assert ("[fp16-overflow] chunk1.mlpackage:" in result.out, "fix: " in result.out) == (
        True,
        True,
    )
    assert engine != "numpy-fp16" or "fp16-overflow" in report.read_text()


def test_what_passes_only_in_fp32_is_not_verified(tmp_path, monkeypatch):
    def amplify(model):
        for part in (model.layers[0].mlp.up_proj, model.layers[0].mlp.down_proj):
            part.weight *= 500

    monkeypatch.setattr("llm_coreml.converter.headroom._CEILING", 1e9)  # so nothing is scaled down
    write_checkpoint(tmp_path / "checkpoint", change=amplify)
    bundle = build(tmp_path / "checkpoint")
    assert llm_coreml.verify(bundle, positions=8, engine="numpy").passed
    result = llm_coreml.verify(bundle, positions=8)
    assert "ane-product-overflow" in rules(result.findings)
    assert (result.passed, is_verified(load(bundle))) == (False, False)
