import json
import shutil

import numpy as np
import pytest
from gemma_support import load_upstream, upstream_logits, write_checkpoint

import bundle_spec
import gemma_ru_coreml
from coreml_model_kit.checkpoint.upstream import Checkpoint
from gemma_ru_coreml import contract, upstream
from gemma_ru_coreml.cli import app


def figures(result, name):
    rows = (row for row in result.comparisons if name in row["figures"])
    return {row["subject"]: row["figures"][name] for row in rows}


def test_an_uncompressed_bundle_passes_and_its_probes_replay(random, tmp_path):
    bundle = shutil.copytree(random.bundle, tmp_path / "bundle")
    result = gemma_ru_coreml.verify(bundle, positions=6, engine="numpy")
    assert result.passed
    bounds = {name: figure["minimum"] for name, figure in figures(result, "logit_cosine").items()}
    assert bounds == dict.fromkeys(
        ("prefill", "steps", "prefill, then steps", "rewind", "guesses"), 0.9999
    )
    assert bundle_spec.validate(bundle) == []

    session = bundle_spec.Session(bundle, engine="numpy-fp16")
    assert session.manifest["probes"] == [
        f"probes/{name}.json" for name in ("guesses_t16", "prefill", "steps")
    ]
    assert bundle_spec.replay(session) == []
    session.hand_over = lambda *_: None
    assert [f.where.split("#")[0] for f in bundle_spec.replay(session)] == ["probes/prefill.json"]


def test_a_compressed_bundle_passes_its_own_thresholds_in_fp16_without_a_fault(
    compressed, tmp_path
):
    bundle = shutil.copytree(compressed, tmp_path / "bundle")
    (tmp_path / "text").write_text("Съешь ещё этих булок.", "utf-16")
    result = gemma_ru_coreml.verify(
        bundle, text=tmp_path / "text", positions=6, engine="numpy-fp16"
    )
    assert (result.passed, result.findings) == (True, ())
    assert figures(result, "hidden_cosine")["steps"]["minimum"] == 0.95
    assert all(f["value"] > 0.99 for f in figures(result, "hidden_cosine").values())  # 4 layers
    assert bundle_spec.replay(bundle_spec.Session(bundle, engine="numpy")) == []


def test_another_checkpoint_fails(random, run_cli, tmp_path):
    other = write_checkpoint(tmp_path / "other", seed=1)
    options = ["--checkpoint", other, "--positions", 2, "--no-record", "--engine", "numpy"]
    result = run_cli(app, "verify", random.bundle, *options)
    assert (result.code, "verification failed" in result.out) == (1, True)


@pytest.mark.parametrize("is_right", [True, False])
def test_on_the_pinned_checkpoint_recorded_ids_are_checked(compressed, monkeypatch, is_right):
    model, ids = load_upstream(compressed.with_name("checkpoint")), [2, 600, 700]
    for _ in range(2):
        ids.append(int(upstream_logits(model, ids)[-1].argmax()))
    monkeypatch.setattr(upstream, "is_pinned", lambda _: True)
    monkeypatch.setattr(upstream, "GOLDEN_PROMPT", ids[:3])
    monkeypatch.setattr(upstream, "GOLDEN_ANSWER", [ids[3], ids[4] + (not is_right)])
    result = gemma_ru_coreml.verify(compressed, positions=1, engine="numpy", record=False)
    assert result.passed == is_right
    for judged in ("upstream", "bundle"):
        assert figures(result, judged)["recorded ids"]["value"] == (1 if is_right else 0.5)


def test_the_recorded_ids_and_the_revision_are_upstreams(external_data):
    golden = json.loads(external_data("gemma/e2e_golden.json").read_bytes())
    assert list(upstream.GOLDEN_PROMPT) == golden["input_ids"]
    assert list(upstream.GOLDEN_ANSWER) == golden["greedy_tokens"]
    assert upstream.CHECKPOINT.revision == golden["metadata"]["revision"]


def test_the_pinned_checkpoint_is_known_by_its_revision_or_its_size(tmp_path):
    assert upstream.is_pinned(Checkpoint(tmp_path, {"revision": upstream.CHECKPOINT.revision}))
    assert not upstream.is_pinned(Checkpoint(tmp_path, {"revision": "0" * 40}))
    assert not upstream.is_pinned(Checkpoint(tmp_path, {}))
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.truncate(10_246_621_918)  # sparse
    assert upstream.is_pinned(Checkpoint(tmp_path, {}))
    (tmp_path / "model.safetensors").unlink()


def test_the_reference_holds_only_the_kept_rows(random):
    from gemma_ru_coreml.reference import Reference

    kept = np.load(random.bundle / contract.NEW_TO_OLD)
    reference, ids = Reference(random.checkpoint, kept), [2, 899, 850, 7]
    assert len(reference.model.model.embed_tokens_per_layer.weight) == 900
    expected = upstream_logits(random.model, kept[ids])[:, kept]
    np.testing.assert_allclose(reference.run(ids).logits, expected, atol=1e-4)
