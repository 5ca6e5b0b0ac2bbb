import json
import shutil

import numpy as np
import pytest
from gemma_support import change_json, script, small_config, write_checkpoint
from safetensors.numpy import load_file, save_file

import bundle_spec
import gemma_ru_coreml
import mlprogram
from bundle_spec.checks.lint import lint
from bundle_spec.spec.manifest import read_manifest
from coreml_model_kit.checkpoint.weights import is_in_tower
from coreml_model_kit.errors import CheckpointError
from coreml_model_kit.llm_names import LM_HEAD, TABLES
from gemma_ru_coreml import contract
from gemma_ru_coreml.cli import app
from gemma_ru_coreml.converter.config import Config
from mlprogram.reader.mlpackage.package import Package

PREFIX = "model.language_model."


def read_config(folder, text_config):
    (folder / "config.json").write_text(json.dumps(text_config))
    return Config.read(folder)


def open_weights(folder):
    return Config.read(folder).open_weights(folder)


def test_the_default_layout_has_the_published_paths():
    layout = contract.Layout(
        context=2048, prefill_length=512, prefill_chunks="all", bits=None, head="int4"
    )
    assert layout.chunk_path("decode", 0) == "decode_dec1_s2048_v2_pal8.mlpackage"
    assert layout.chunk_path("prefill", 3) == "prefill_pre4_s2048_t512_v2_pal8.mlpackage"


def test_bundles_validate(toy, random, compressed):
    for bundle in (toy, random.bundle, compressed):
        assert bundle_spec.validate(bundle) == []


def test_the_lint_finds_nothing_above_a_note(toy):
    assert {finding.severity for finding in lint(toy)} <= {"note"}


def test_a_state_that_is_too_narrow_is_named_by_the_build_and_the_lint(random, tmp_path, caplog):
    """https://github.com/apple/coremltools/issues/2631"""
    package = next(random.bundle.glob("decode_dec1_*"))
    assert "ane-state-width" in {f.rule for f in mlprogram.lint(package, neural_engine=True)}
    (tmp_path / "taken").write_text("")
    with pytest.raises(mlprogram.Error):
        gemma_ru_coreml.build(tmp_path / "taken", checkpoint=random.checkpoint, context=16)
    assert "A state will be 16 wide" in caplog.text


@pytest.mark.parametrize("words", [1, 100])
def test_a_prompt_that_fills_the_context_gets_a_warning(checkpoint, tmp_path, caplog, words):
    (prompt := tmp_path / "prompt.txt").write_text("Исправь " * words, "utf-8")
    with pytest.raises(mlprogram.Error, match="not a bundle"):  # which spares the build
        gemma_ru_coreml.build(prompt, checkpoint=checkpoint, context=64, prompt_file=prompt)
    assert ("cannot proofread" in caplog.text) == (words == 100)


def test_graphs_have_no_lookup_no_fused_attention_and_no_block_scales(toy):
    """For block scales: https://github.com/apple/coremltools/issues/2716"""
    manifest = read_manifest(toy)
    assert "coremltools" in manifest["tools"]
    for name, graph in manifest["graphs"].items():
        ops = Package(toy / graph["formats"]["mlpackage"]).function("main").body.ops
        types = {op.type for op in ops}
        assert not types & {"gather", "scaled_dot_product_attention", "cast"}
        assert "float32" not in {out.type.dtype for op in ops for out in op.outputs}
        compression = "blockwise_shift_scale" if name.endswith("head") else "lut_to_dense"
        assert {t for t in types if t.startswith("constexpr")} == {f"constexpr_{compression}"}
        assert graph["compute_units"] == "cpuAndNeuralEngine"
    assert manifest["graphs"]["head"]["compression"] == "int4"


def test_without_an_adapter_the_bundle_says_that_it_is_not_fine_tuned(toy):
    assert "base model, not fine-tuned" in read_manifest(toy)["description"]
    assert "base model, not fine-tuned" in (toy / "NOTICE").read_text()
    assert "Apache License" in (toy / "LICENSE").read_text()


def test_a_checkpoint_of_ones_own_is_not_called_the_base_model(compressed):
    assert read_manifest(compressed)["description"].endswith(": with no adapter.")


def test_prefill_packages_that_write_no_cache_can_be_left_out(compressed):
    chunks = json.loads((compressed / contract.CONFIG).read_bytes())["prefill"]["chunks"]
    assert [chunk["path"] for chunk in chunks] == sorted(p.name for p in compressed.glob("pre*"))
    assert [chunk["states"] for chunk in chunks] == [
        ["kv_cache_sliding"],
        ["kv_cache_full"],
        ["kv_cache_sliding"],
    ]


def test_int8_rows_times_their_scales_are_the_checkpoint_rows(compressed):
    session = bundle_spec.Session(compressed)
    tensors = load_file(compressed.with_name("checkpoint") / "model.safetensors")
    for table in TABLES.values():
        values = session.sidecar(f"pruned_vocab/sidecars/{table}_q8.bin")
        scales = session.sidecar(f"pruned_vocab/sidecars/{table}_scales.bin")[:, None]
        error = values * scales.astype(np.float32) - tensors[f"{PREFIX}{table}.weight"]
        assert (values.dtype, scales.dtype) == (np.int8, np.float16)
        assert (np.abs(error) <= 0.51 * scales).all()


def test_kept_rows_are_read_across_blocks(checkpoint, monkeypatch):
    monkeypatch.setattr("coreml_model_kit.checkpoint.weights._ROWS_AT_ONCE", 100)
    weights, kept = open_weights(checkpoint), np.array([0, 99, 100, 450, 451, 1099])
    blocks = list(weights.rows("embed_tokens.weight", kept))
    assert [len(block) for block in blocks] == [2, 1, 2, 1]
    assert np.array_equal(np.concatenate(blocks), weights.read("embed_tokens.weight")[kept])


def test_the_real_config_gives_the_real_tensors_and_the_known_chunks(external_data, tmp_path):
    config = Config.read(external_data("gemma"))
    listed = json.loads(external_data("gemma/tensor_manifest.json").read_bytes())["tensors"]
    text = {name: tuple(t["shape"]) for name, t in listed.items() if name.startswith(PREFIX)}
    assert script("random_checkpoint").stored_shapes(config) == text
    assert all(is_in_tower(name) for name in listed.keys() - text.keys())
    assert read_config(tmp_path, script("random_checkpoint").E2B) == config


@pytest.mark.parametrize(
    ("layers", "shared", "starts"),
    [
        ("SSSSF" * 7, 20, [0, 8, 15, 25]),
        ("SSFSSFSFSF", 4, [0, 3, 6, 8]),
        ("SFSSF", 0, [0, 2, 3, 4]),
    ],
)
def test_chunk_borders_follow_the_sharing_of_keys_and_values(tmp_path, layers, shared, starts):
    chunks = read_config(tmp_path, small_config(layers, num_kv_shared_layers=shared)).chunks()
    assert [chunk.start for chunk in chunks] == starts
    assert [layer for chunk in chunks for layer in chunk] == list(range(len(layers)))


def test_a_checkpoint_saved_again_by_transformers_reads_the_same(random, tmp_path):
    """In shards, in fp32, under the other prefix, without the dead tensors, with a newer config."""
    random.model.save_pretrained(tmp_path, max_shard_size="300KB", save_original_format=False)
    assert (tmp_path / "model.safetensors.index.json").exists()
    config = Config.read(random.checkpoint)
    assert Config.read(tmp_path) == config
    original, saved = open_weights(random.checkpoint), open_weights(tmp_path)
    for name in (*config.tensor_shapes(), LM_HEAD):
        assert np.array_equal(saved.read(name), original.read(name))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("model.vision_tower.patch.weight", np.ones(3, np.float32), None),
        (f"{PREFIX}layers.3.layer_scalar", None, "lacks the tensor .*layers.3.layer_scalar"),
        (f"{PREFIX}layers.0.extra.weight", np.ones(3, np.float32), "unexpected tensor .*0.extra"),
        (f"{PREFIX}norm.weight", np.ones(3, np.float32), r"shape \[64\]"),
    ],
)
def test_each_tensor_is_used_or_knowingly_skipped(checkpoint, tmp_path, name, value, message):
    folder = shutil.copytree(checkpoint, tmp_path / "checkpoint")
    tensors = load_file(folder / "model.safetensors") | {name: value}
    save_file({n: t for n, t in tensors.items() if t is not None}, folder / "model.safetensors")
    if message is None:
        assert open_weights(folder).read("norm.weight").shape == (64,)
    else:
        with pytest.raises(CheckpointError, match=message):
            gemma_ru_coreml.build(tmp_path / "out", checkpoint=folder, context=16)
        assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gemma3_text"}, "another architecture"),
        ({"enable_moe_block": True}, "enable_moe_block: expected False"),
        ({"hidden_size_per_layer_input": 0}, "hidden_size_per_layer_input: expected a positive"),
        ({"num_kv_shared_layers": 8}, "both kinds of layer"),
        ({"rope_parameters": {}}, "lacks 'sliding_attention'"),
    ],
)
def test_a_config_with_other_maths_is_refused(tmp_path, changes, message):
    with pytest.raises(CheckpointError, match=message):
        read_config(tmp_path, small_config(**changes))


def test_the_tokenizer_of_gemma_3_is_refused(tmp_path):
    folder = write_checkpoint(tmp_path / "checkpoint")
    path = folder / "tokenizer.json"
    path.write_text(path.read_text("utf-8").replace("<|turn>", "<start_of_turn>"), "utf-8")
    with pytest.raises(CheckpointError, match=r"lacks the token <\|turn>"):
        gemma_ru_coreml.build(tmp_path / "out", checkpoint=folder, context=16)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--context", "1"], "--context: expected 2 to"),
        (["--context", "9000"], "at most 8192 for this model"),
        (["--context", "64", "--prefill-length", "65"], "--prefill-length: expected 2 to 64"),
        (["--vocab-size", "many"], "a number or full"),
        (["--vocab-size", "300"], "--vocab-size: expected at least"),
        (["--vocab-size", "900", "--keep-ids", "x.npy"], "Leave out --vocab-size"),
        (["--prompt-file", "missing.txt"], "missing.txt"),
    ],
)
def test_bad_options_are_refused_before_any_work(run_cli, tmp_path, arguments, message):
    result = run_cli(app, "build", "--stand-in", "--out", tmp_path / "out", *arguments)
    assert (result.code, message in result.err) == (2, True), result.err
    assert not (tmp_path / "out").exists()


def test_a_second_build_with_the_same_ids_has_the_same_bytes(toy, run_cli, tmp_path):
    sizes = ["--context", 128, "--prefill-length", 16, "--keep-ids", toy]
    result = run_cli(app, "build", "--stand-in", "--out", tmp_path / "again", *sizes, "--json")
    assert json.loads(result.out)["stand_in"]
    assert "base model, not fine-tuned" in result.err
    assert read_manifest(tmp_path / "again") == read_manifest(toy)


def test_a_size_that_disagrees_with_the_graphs_fails_validation(toy, tmp_path):
    bundle = shutil.copytree(toy, tmp_path / "bundle")
    change_json(bundle / contract.CONFIG, lambda config: config["prefill"].update(length=17))
    assert any("prefill_length" in repr(finding) for finding in bundle_spec.validate(bundle))
