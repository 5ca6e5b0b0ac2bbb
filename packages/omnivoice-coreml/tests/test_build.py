import json
import shutil

import ml_dtypes
import numpy as np
import pytest
from bundle_edits import put
from omnivoice_support import (
    BOSON_TEXT,
    LLAMA_TEXT,
    build,
    change_json,
    change_tensors,
    rules,
    write_voice,
)
from safetensors.numpy import load_file, save_file

import bundle_spec
import mlprogram
from bundle_spec.checks.lint import assess_graphs
from bundle_spec.publish.card import update_card
from coreml_model_kit.errors import CheckpointError
from mlprogram import InputError
from omnivoice_coreml import Pipeline, contract
from omnivoice_coreml.contract import Bucket

BOSON, LLAMA = "LICENSE-Boson-Higgs-Audio-2", "LICENSE-Meta-Llama-3"


def read(path):
    return json.loads(path.read_bytes())


@pytest.fixture
def own(checkpoint, tmp_path):
    return shutil.copytree(checkpoint, tmp_path / "checkpoint")


def test_the_bundle_lacks_only_a_licence_text_and_what_was_not_compiled(bundle):
    findings = bundle_spec.validate(bundle)
    assert rules(findings) == {"format-missing", "license-missing"}
    assert [f.where for f in findings if f.rule == "license-missing"] == [LLAMA]
    manifest = read(bundle / "bundle.json")
    assert {graph["compute_units"] for graph in manifest["graphs"].values()} == {
        "cpuAndNeuralEngine"
    }
    assert manifest["files"]["voices/rita.json"]["schema"] == "schemas/voice.schema.json"


def test_the_model_card_and_the_notice_give_the_terms_and_the_credit(bundle):
    card = update_card("", read(bundle / "bundle.json"))
    for text in (card, (bundle / "NOTICE").read_text("utf-8")):
        assert "non-commercial use only" in text
        assert "Built with Higgs Materials" in text
    assert (bundle / BOSON).read_text() == BOSON_TEXT


def test_the_lint_warns_only_of_the_waived_audio_output(bundle):
    assessments = assess_graphs(bundle).values()
    warnings = [f for each in assessments for f in each.findings if f.severity != "note"]
    assert [(f.rule, f.tensors, bool(f.waived)) for f in warnings] == [
        ("ane-axis-limit", ("audio",), True)
    ]
    assert min(f.share for each in assessments for f in each.functions.values()) > 0.99


@pytest.mark.parametrize("package", ["step", "HiggsAudio2Decoder"])
def test_weights_are_stored_once(bundle, package):
    path = bundle / f"{package}.mlpackage"
    costs = mlprogram.count_cost(path).values()
    assert next(path.rglob("weight.bin")).stat().st_size < 1.1 * max(c.weight_bytes for c in costs)


def test_the_default_buckets_follow_the_published_rule():
    room = contract.voice_positions(125)
    conds = [Bucket.holding(target, room).cond for target in contract.DEFAULT_BUCKETS]
    assert conds == [224, 256, 288, 352, 384, 416, 480, 512, 544, 608, 640, 672]


def test_a_config_that_disagrees_with_the_graphs_is_invalid(copy):
    with bundle_spec.edit(copy) as draft:
        draft.write_json(
            "omnivoice.json", read(copy / "omnivoice.json") | {"decoder_frames": [32, 64]}
        )
    [error] = [finding for finding in bundle_spec.validate(copy) if finding.severity == "error"]
    assert "decoder_frames/1" in str(error)


def test_push_refuses_a_bundle_that_lacks_a_licence_text(bundle, monkeypatch):
    monkeypatch.setattr(
        "bundle_spec.publish.push.Remote", lambda _: pytest.fail("it was let through")
    )
    result = bundle_spec.push(bundle, "owner/name", revision="staging", dry_run=True)
    assert not result.accepted
    assert [finding.where for finding in result.findings if finding.severity == "error"] == [LLAMA]


def test_a_rebuild_keeps_voices_and_licences_and_makes_room(copy, checkpoint, tmp_path, caplog):
    before = (copy / "voices/rita.json").read_bytes()
    write_voice(copy / "voices", "toy", source={"kind": "designed", "stand_in": True})
    bundle_spec.init(copy)
    other = tmp_path / "other/voices"
    rogerio = write_voice(other, "rogerio", frames=190)
    write_voice(other, "rita", frames=50)
    (llama := tmp_path / "llama.txt").write_text(LLAMA_TEXT, "utf-16")
    build(copy, checkpoint=checkpoint, buckets=[32], voices=other.parent, license_files=[llama])
    assert "non-commercial" in caplog.text
    assert "rita.json is not imported" in caplog.text
    assert "toy is left out" in caplog.text
    assert "no voice yet" not in caplog.text
    first = {path: path.read_bytes() for path in copy.rglob("*") if path.is_file()}

    build(copy, checkpoint=checkpoint, buckets=[32])
    assert {path: path.read_bytes() for path in copy.rglob("*") if path.is_file()} == first
    assert (copy / "voices/rita.json").read_bytes() == before
    assert (copy / "voices/rogerio.json").read_bytes() == rogerio.read_bytes()
    assert (copy / LLAMA).read_text() == LLAMA_TEXT
    config = read(copy / "omnivoice.json")
    assert config["voices"] == Pipeline(copy).voices == ["rita", "rogerio"]
    assert config["step_buckets"] == [{"function": "c288_t32", "cond": 288, "target": 32}]
    assert rules(bundle_spec.validate(copy)) == {"format-missing"}


def test_a_sharded_bf16_checkpoint_of_links_builds(own, tmp_path, caplog):
    tensors = load_file(own / "model.safetensors")
    (own / "model.safetensors").unlink()
    shards = {name: f"model-0000{len(name) % 2}.safetensors" for name in tensors}
    for shard in set(shards.values()):
        part = {
            name: array if array.dtype == np.int64 else array.astype(ml_dtypes.bfloat16)
            for name, array in tensors.items()
            if shards[name] == shard
        }
        save_file(part, tmp_path / shard)
        (own / shard).symlink_to(tmp_path / shard)
    (own / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    out = build(tmp_path / "out", checkpoint=own, buckets=[32], longest_voice=2)
    assert f"run: omnivoice-coreml voice defaults {out}" in caplog.text
    assert read(out / "omnivoice.json")["step_buckets"][0]["function"] == "c128_t32"
    assert Pipeline(out).synthesize("Yes.", quality=1).report.frames == 24


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: change_tensors(f, lambda t: t.pop("llm.norm.weight")), "lacks .* llm.norm"),
        (lambda f: change_tensors(f, lambda t: t.update(extra=np.ones(1))), "unexpected .* extra"),
        (
            lambda f: change_tensors(f / "audio_tokenizer", lambda t: t.update(more=np.ones(1))),
            "unexpected tensor more",
        ),
        (
            lambda f: change_tensors(f, lambda t: t["codebook_layer_offsets"].fill(0)),
            "codebook_layer_offsets",
        ),
        (
            lambda f: change_json(f / "config.json", lambda c: c["llm_config"].update(head_dim=8)),
            r"q_proj.weight of shape \[32, 32\]",
        ),
        (
            lambda f: change_json(
                f / "config.json", lambda c: c["llm_config"].update(use_sliding_window=True)
            ),
            "use_sliding_window: expected False, found True",
        ),
        (lambda f: change_json(f / "config.json", lambda c: c.pop("llm_config")), "llm_config"),
        (lambda f: shutil.rmtree(f / "audio_tokenizer"), "audio_tokenizer/config.json"),
        (
            lambda f: (f / "tokenizer.json").write_text(
                "version https://git-lfs.github.com/spec/v1"
            ),
            "git lfs pull",
        ),
        (lambda f: (f / "tokenizer.json").write_text("{"), "cannot be read as a tokenizer"),
    ],
)
def test_a_bad_checkpoint_is_named_and_the_old_bundle_stays(own, copy, damage, message):
    damage(own)
    put(copy, "/sources", {})  # or it would be refused as another model's
    before = (copy / "bundle.json").read_bytes()
    with pytest.raises(CheckpointError, match=message):
        build(copy, checkpoint=own, buckets=[32])
    assert (copy / "bundle.json").read_bytes() == before


def test_bad_options_are_refused_before_any_graph_is_written(checkpoint, tmp_path):
    long = write_voice(tmp_path / "voices", "long", frames=200)
    (tmp_path / "empty").mkdir()
    for options, message in [
        ({"buckets": [48]}, "multiples of 32"),
        ({"buckets": []}, "multiples of 32"),
        ({"longest_voice": float("nan")}, "2 to 30 seconds"),
        ({"buckets": [32], "longest_voice": 3, "voices": long}, "long is too long"),
        ({"voices": tmp_path / "empty"}, "has no voices/"),
        ({"license_files": [long]}, "expected the text of"),
    ]:
        with pytest.raises(InputError, match=message):
            build(tmp_path / "out", checkpoint=checkpoint, **options)
    assert not (tmp_path / "out").exists()
