import copy
import json
import shutil
import subprocess
import sys

import pytest
import tokenizers
from llm_support import (
    BLOCK,
    CONTEXTS,
    IDS,
    build,
    change_json,
    upstream_logits,
    worst_kl,
    write_checkpoint,
)

import bundle_spec
import llm_coreml
import mlprogram
from bundle_spec.checks.replay import run_probes
from bundle_spec.publish.card import update_card
from coreml_model_kit.errors import CheckpointError
from llm_coreml import Pipeline
from llm_coreml.cli import app
from llm_coreml.runtime.bundle import open_decoder


@pytest.fixture
def checkpoint(random, tmp_path):
    return shutil.copytree(random.checkpoint, tmp_path / "checkpoint")


@pytest.fixture
def loads(monkeypatch):
    """The function and the compute units of each load."""
    found, load = [], mlprogram.load

    def note(path, function, engine, units, trace):
        found.append((function, units))
        return load(path, function, engine, units, trace)

    monkeypatch.setattr(mlprogram, "load", note)
    return found


def weight_bytes(bundle):
    return sum(path.stat().st_size for path in bundle.glob("chunk*.mlpackage/**/weight.bin"))


def test_functions_share_their_weights_unless_they_are_separate(random, checkpoint):
    separate = build(checkpoint, separate=True)
    graphs = bundle_spec.Session(separate).manifest["graphs"]
    assert {name: list(graph["functions"]) for name, graph in graphs.items()} == {
        **{f"chunk1_{role}_{n}": ["main"] for role in ("decode", "prefill") for n in CONTEXTS},
        "head": ["main"],
    }
    assert weight_bytes(random.bundle) < 1.1 * weight_bytes(separate) / 4
    assert worst_kl(Pipeline(separate, engine="numpy").logits(IDS), random.logits) < 1e-3
    assert llm_coreml.verify(separate, positions=8, engine="numpy").passed
    assert bundle_spec.replay(bundle_spec.Session(separate, engine="numpy")) == []
    assert "ane-state-multifunction" not in {each.rule for each in bundle_spec.lint(separate)}
    (note,) = [f for f in bundle_spec.lint(random.bundle) if f.rule == "ane-state-multifunction"]
    assert "prefill" in note.found
    assert "decode" not in note.found


def test_it_starts_on_the_shortest_context_and_moves_with_its_cache(random, loads):
    decoder = open_decoder(bundle_spec.Session(random.bundle, engine="numpy"), "never")
    short, long = CONTEXTS
    found = [decoder.logits(IDS[:end]) for end in range(1, short + 1)]
    assert [function for function, _ in loads] == [f"decode_{short}", "decode"]
    found += [decoder.logits(IDS[:end]) for end in range(short + 1, long + 1)]
    assert worst_kl(found, random.logits) < 1e-3
    assert decoder.computed_tokens == long
    assert set(decoder.session._models) == {("chunk1", f"decode_{long}"), ("head", "decode")}
    assert worst_kl(decoder.logits(IDS[:9]), random.logits[8]) < 1e-3
    assert (decoder.steps.context, decoder.computed_tokens) == (short, long + 1)
    with pytest.raises(mlprogram.InputError, match=f"at most {long} tokens"):
        decoder.logits([*IDS, 1])


def test_prefill_is_loaded_when_used_and_on_its_own_compute_units(random, loads):
    session = bundle_spec.Session(
        random.bundle, engine="numpy", compute_units={"prefill": "cpuAndGPU"}
    )
    decoder = open_decoder(session)
    decoder.logits(IDS[:2])
    assert {units for _, units in loads} == {"cpuAndNeuralEngine"}
    assert worst_kl(decoder.logits(IDS[: 2 * BLOCK]), random.logits[2 * BLOCK - 1]) < 1e-3
    assert loads[2:] == [(f"prefill_{CONTEXTS[0]}", "cpuAndGPU")]


def test_the_core_ml_engine_accepts_the_runtimes_calls(random, fake_mac):
    decoder = open_decoder(bundle_spec.Session(random.bundle))
    for end in (12, 30):
        assert worst_kl(decoder.logits(IDS[:end]), random.logits[end - 1]) < 1e-2
    assert len(fake_mac.loads) == 5


def test_an_adapter_is_merged_as_peft_merges_it(random, checkpoint, tmp_path):
    import peft
    import torch

    options = peft.LoraConfig(r=3, lora_alpha=5, target_modules="all-linear", use_dora=True)
    torch.manual_seed(0)
    tuned = peft.get_peft_model(copy.deepcopy(random.model), options)
    for parameter in (each for each in tuned.parameters() if each.requires_grad):
        parameter.data += 0.1 * torch.randn_like(parameter)
    tuned.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    expected = upstream_logits(tuned.eval(), IDS)
    bundle = build(checkpoint, adapter=tmp_path / "adapter")
    assert worst_kl(Pipeline(bundle, engine="numpy").logits(IDS), expected) < 1e-3
    assert worst_kl(random.logits, expected) > 0.1
    assert llm_coreml.verify(bundle, positions=8, engine="numpy").passed


@pytest.mark.parametrize(
    ("card", "files", "option", "name", "carried"),
    [
        ("license: apache-2.0", {"NOTICE": "Theirs."}, None, "Apache-2.0", ["LICENSE", "NOTICE"]),
        (
            "license: llama3.2",
            {"LICENSE.txt": "a", "USE_POLICY.md": "b"},
            None,
            "llama3.2",
            ["LICENSE.txt", "USE_POLICY.md", "NOTICE"],
        ),
        (
            "license: other\nlicense_name: qwen-research",
            {},
            "Terms",
            "qwen-research",
            ["LICENSE", "NOTICE"],
        ),
        ("license: gemma", {}, None, "gemma", None),
        ("tags: []", {}, "\n  Apache License\n  Version 2.0,", "apache-2.0", ["LICENSE", "NOTICE"]),
        ("tags: []", {"LICENSE": "MIT License\n"}, None, "mit", ["LICENSE", "NOTICE"]),
        ("license: other", {"LICENSE": "MIT License\n"}, None, "other", ["LICENSE", "NOTICE"]),
        (
            "tags: []",
            {"LICENSE-CODE": "MIT License\n", "LICENSE-MODEL": "Research only."},
            None,
            "NOASSERTION",
            ["LICENSE-CODE", "LICENSE-MODEL", "NOTICE"],
        ),
    ],
)
def test_the_checkpoints_licence_is_carried(
    checkpoint, tmp_path, card, files, option, name, carried
):
    for relative, text in {"README.md": f"---\n{card}\n---\n", **files}.items():
        (checkpoint / relative).write_text(text)
    (given := tmp_path / "terms").write_text(option or "")
    bundle = build(checkpoint, context=8, license_file=option and given)
    (terms,) = bundle_spec.Session(bundle).manifest["licenses"]
    assert terms["id"] == name
    assert [each.rule for each in bundle_spec.validate(bundle)] == ["license-missing"] * (
        not carried
    )
    assert not carried or terms["files"] == carried
    assert all(text in (bundle / relative).read_text() for relative, text in files.items())


LLAMA = (
    "Built with Llama. Llama 3.2 is licensed under the Llama 3.2 Community License, "
    "Copyright © Meta Platforms, Inc. All Rights Reserved."
)


@pytest.mark.parametrize(
    ("card", "terms", "tag", "required"),
    [
        ("license: llama3.2", "Terms", "llama3.2", LLAMA),
        ("tags: []", "LLAMA 3.2 COMMUNITY LICENSE AGREEMENT\nTerms", "llama3.2", LLAMA),
        ("license:\n- gemma", "Terms", "gemma", "the Gemma Terms of Use found at ai.google.dev/"),
    ],
)
def test_a_licence_gets_the_notice_that_it_requires_and_the_hubs_tag(
    checkpoint, card, terms, tag, required
):
    (checkpoint / "README.md").write_text(f"---\n{card}\n---\n")
    (checkpoint / "LICENSE.txt").write_text(terms)
    bundle = build(checkpoint, context=8)
    shown = update_card("", bundle_spec.Session(bundle).manifest)
    assert required in (bundle / "NOTICE").read_text("utf-8")
    assert (required in shown.replace("\\", ""), f"\nlicense: {tag}\n" in shown) == (True, True)


def test_an_end_token_that_the_tokenizer_appends_is_no_part_of_the_prefix(checkpoint):
    made = tokenizers.Tokenizer.from_file(path := str(checkpoint / "tokenizer.json"))
    made.post_processor = tokenizers.processors.TemplateProcessing(
        single="<|im_start|> $A <|im_end|>",
        special_tokens=[("<|im_start|>", 256), ("<|im_end|>", 257)],
    )
    made.save(path)
    bundle = build(checkpoint, context=19)
    assert json.loads((bundle / "model_config.json").read_bytes())["prefix_token_ids"] == [256]
    assert Pipeline(bundle).encode("Hi") == made.encode("Hi").ids[:-1]
    assert llm_coreml.verify(bundle, positions=8, engine="numpy").passed


@pytest.mark.parametrize("is_base_named", [True, False])
def test_an_adapter_from_mlx_lm_gets_the_command_that_fuses_it(random, tmp_path, is_base_named):
    settings = {"fine_tune_type": "lora", "lora_parameters": {"rank": 8}, "model": "owner/base"}
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings))
    base = random.checkpoint if is_base_named else None
    with pytest.raises(CheckpointError, match=r"mlx_lm\.fuse .* as --checkpoint"):
        llm_coreml.build(tmp_path / "out", checkpoint=base, adapter=tmp_path)


def test_a_chunk_of_many_layers_gets_a_note_with_the_way_out(
    run_cli, random, tmp_path, monkeypatch
):
    monkeypatch.setattr("llm_coreml.converter.layout._SURE_LAYERS", 2)
    given = ["build", "--checkpoint", random.checkpoint, "--out", tmp_path / "out", "--bits", 16]
    given += ["--context", 8, "--wide", "none"]
    assert "--layers-per-chunk 2" in run_cli(app, *given).err
    assert "--layers-per-chunk" not in run_cli(app, *given, "--layers-per-chunk", 2).err
    assert len(list((tmp_path / "out").glob("chunk*"))) == 2
    assert "expected at least 1" in run_cli(app, *given, "--layers-per-chunk", 0).err


def test_stop_ids_and_sampling_come_from_every_file_that_states_them(checkpoint):
    change_json(checkpoint / "config.json", eos_token_id=[7, 8])
    change_json(checkpoint / "generation_config.json", eos_token_id=9, do_sample=True, top_p=0.8)
    config = json.loads((build(checkpoint, context=8) / "model_config.json").read_bytes())
    assert sorted(config["stop_token_ids"]) == [7, 8, 9, 257]
    assert config["sampling"] == {
        "temperature": 1,
        "top_k": 50,
        "top_p": 0.8,
        "repetition_penalty": 1,
    }


def test_a_model_without_a_template_gives_logits_and_says_why_it_cannot_chat(random, checkpoint):
    change_json(checkpoint / "tokenizer_config.json", chat_template=None)
    pipeline = Pipeline(build(checkpoint, context=8), engine="numpy")
    assert worst_kl(pipeline.logits(IDS[:8]), random.logits[:8]) < 1e-3
    with pytest.raises(bundle_spec.BundleError, match="no chat template"):
        pipeline.chat("Hi")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--bits", 2], "--bits"),
        (["--size", "1GB", "--bits", 4], "not both"),
        (["--context", "8,x"], "numbers like"),
        (["--context", "16,65"], "from 8 to 64"),
        (["--context", 16, "--context", 32, "--prefill-length", 17], "2 to 16"),
    ],
)
def test_a_bad_option_is_named(random, run_cli, tmp_path, options, message):
    result = run_cli(
        app, "build", "--checkpoint", random.checkpoint, "--out", tmp_path / "out", *options
    )
    assert (result.code, message in result.err) == (2, True)


def test_building_and_chatting_need_no_torch_and_give_the_same_bytes_each_time(toy, tmp_path):
    program = (
        "import sys; sys.modules.update(torch=None, transformers=None); import llm_coreml;"
        "llm_coreml.build(sys.argv[1], stand_in=True, context=512);"
        "assert llm_coreml.Pipeline(sys.argv[1]).chat('Hi', max_tokens=2).tokens == 2"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path / "again"], check=True)
    first, second = (bundle_spec.Session(each).manifest for each in (toy, tmp_path / "again"))
    assert first["files"] == second["files"]


class TestVerify:
    def test_it_takes_every_route_and_its_probes_replay(self, random, tmp_path):
        bundle = shutil.copytree(random.bundle, tmp_path / "bundle")
        result = llm_coreml.verify(bundle, positions=8, engine="numpy")
        assert result.passed
        routes = ["prefill", "steps", "prefill, then steps", "change of context", "rewind"]
        subjects = [row["subject"] for row in result.comparisons]
        assert subjects == ["tokenizer", "config", "head", *routes]
        assert bundle_spec.validate(bundle) == []
        session = bundle_spec.Session(bundle, engine="numpy-fp16")
        assert len(session.manifest["probes"]) == 2 * len(CONTEXTS)
        assert bundle_spec.replay(session) == []
        session.hand_over = lambda *_: None
        failed = [each.where.partition("#")[0] for each in bundle_spec.replay(session)]
        assert failed == [f"probes/prefill_{context}.json" for context in CONTEXTS]

        # Prefill on the GPU is not recorded as a run on the Neural Engine.
        session = bundle_spec.Session(
            bundle, engine="numpy", compute_units={"prefill": "cpuAndGPU"}
        )
        assert run_probes(session).run["compute_units"] == {
            "chunk1": "cpuAndGPU",
            "head": "cpuAndNeuralEngine",
        }

    @pytest.mark.parametrize(
        ("broken", "subject"),
        [
            ("coreml_model_kit.runtime.llm.chain.Chain.take_states", "change of context"),
        ],
    )
    def test_a_cache_that_is_lost_fails_its_route(self, random, monkeypatch, broken, subject):
        monkeypatch.setattr(broken, lambda *_, **__: None)
        result = llm_coreml.verify(random.bundle, positions=8, engine="numpy", record=False)
        passed = {row["subject"]: row["passed"] for row in result.comparisons}
        assert (result.passed, passed[subject], passed["steps"]) == (False, False, True)

    def test_another_checkpoint_fails(self, random, run_cli, tmp_path):
        write_checkpoint(tmp_path / "other", seed=1)
        options = ["--checkpoint", tmp_path / "other", "--no-record", "--engine", "numpy"]
        result = run_cli(app, "verify", random.bundle, *options)
        assert (result.code, "verification failed" in result.out) == (1, True)
