import base64
import json
import re
import sys

import numpy as np
import pytest
import torch
from moss_support import copy, edit_json
from safetensors.numpy import load_file, save_file
from sentencepiece import SentencePieceProcessor

import bundle_spec
import moss_tts_coreml
from bundle_spec.spec.files import hash_file
from coreml_model_kit.errors import CheckpointError
from moss_tts_coreml.checkpoint import read_codec_weights, read_configs, read_speech_weights


@pytest.fixture
def sources(toy_sources, tmp_path):
    return {role: copy(folder, tmp_path / role) for role, folder in vars(toy_sources).items()}


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def assert_same_weights(found, expected):
    assert found.keys() == expected.keys()
    assert all(np.array_equal(found[name], expected[name]) for name in expected)


def test_the_bundle_is_valid_and_has_the_published_files(toy):
    assert bundle_spec.validate(toy) == []
    assert {finding.severity for finding in bundle_spec.lint(toy)} == {"note"}
    assert {path.name for path in toy.iterdir()} >= {
        *("GlobalDecoder.mlmodelc", "LocalDecoder.mlmodelc"),
        *("CodecEncoder.mlmodelc", "CodecDecoder.mlmodelc"),
        *("config.json", "tokenizer.model", "tokenizer_swift.json", "LICENSE"),
        *("run_coreml.py", "benchmark_coreml.py", "requirements-runtime.txt"),
    }
    manifest = json.loads((toy / "bundle.json").read_text())
    assert "mlmodelc" in manifest["required_formats"]
    assert {graph["compute_units"] for graph in manifest["graphs"].values()} == {"cpuOnly"}
    assert "Apache License" in (toy / "LICENSE").read_text()


def test_the_config_has_what_the_swift_sdk_needs_and_the_states(toy):
    config = json.loads((toy / "config.json").read_text())
    assert dict(list(config.items())[:9]) == {
        "model_type": "moss_tts_nano_coreml",
        "sample_rate": 48000,
        "channels": 2,
        "samples_per_frame": 3840,
        "codebooks": 16,
        "codebook_size": 1024,
        "hidden_size": 48,
        "context_length": 1024,
        "prefill_limit": 256,
    }
    cache = config["graphs"]["GlobalDecoder"]["states"]["key_cache"]
    assert cache == {"dtype": "float16", "shape": [2, 1, 3, 1024, 16]}
    assert config["sources"].keys() == {"checkpoint", "codec"}


def test_a_config_that_disagrees_with_the_graphs_is_invalid(toy, tmp_path):
    bundle = copy(toy, tmp_path / "bundle")
    config = json.loads((bundle / "config.json").read_text())
    with bundle_spec.edit(bundle) as draft:
        draft.write_json("config.json", config | {"context_length": 2048})
    assert "dimension-differs" in {finding.rule for finding in bundle_spec.validate(bundle)}


def test_the_swift_tokenizer_lists_the_same_pieces(toy):
    swift = json.loads((toy / "tokenizer_swift.json").read_text("utf-8"))
    model = (toy / "tokenizer.model").read_bytes()
    theirs = SentencePieceProcessor(model_proto=model)
    assert [(p["text"], p["score"], p["type"] == 6) for p in swift["pieces"]] == [
        (theirs.id_to_piece(i), theirs.get_score(i), theirs.is_byte(i)) for i in range(len(theirs))
    ]
    charsmap = base64.b64decode(swift["precompiled_charsmap"])
    assert charsmap
    assert charsmap in model


def test_the_real_tokenizer_gives_a_file_of_the_published_size(small):
    assert (small.bundle / "tokenizer_swift.json").stat().st_size == 1_011_700


def test_a_second_build_has_the_same_bytes(toy, tmp_path, run_cli):
    from moss_tts_coreml.cli import app

    result = run_cli(app, "build", "--stand-in", "--out", tmp_path / "again", "--json")
    assert json.loads(result.out)["stand_in"] is True
    for path, entry in json.loads((toy / "bundle.json").read_text())["files"].items():
        if ".mlmodelc/" not in path or sys.platform != "darwin":  # Xcode makes no such promise
            assert hash_file(tmp_path / "again" / path) == entry["sha256"]


def test_a_pickle_with_tied_heads_gives_the_same_weights(sources):
    folder, (config, _) = sources["checkpoint"], read_configs(*sources.values())
    expected = read_speech_weights(folder, config)
    tensors = {name: torch.tensor(array) for name, array in expected.items()}
    tensors |= {head: tensors[table] for head, table in config.tied_heads.items()}
    tensors["local_transformer.wte.weight"] = torch.zeros(1)
    (folder / "model.safetensors").unlink()
    torch.save(tensors, folder / "pytorch_model.bin")
    assert_same_weights(read_speech_weights(folder, config), expected)

    tensors["audio_lm_heads.3.weight"] = tensors["audio_lm_heads.3.weight"] + 1
    torch.save(tensors, folder / "pytorch_model.bin")
    with pytest.raises(CheckpointError, match=r"audio_lm_heads\.3\.weight to equal"):
        read_speech_weights(folder, config)


def test_no_code_in_a_checkpoint_is_run(sources, tmp_path):
    class Payload:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    (sources["checkpoint"] / "model.safetensors").unlink()
    torch.save({"transformer.wte.weight": Payload()}, sources["checkpoint"] / "pytorch_model.bin")
    with pytest.raises(CheckpointError, match="more than tensors"):
        moss_tts_coreml.build(tmp_path / "out", **sources)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("in_proj", ["in_projs.0.weight", "in_proj_weight"])
def test_the_codecs_older_spellings_give_the_same_weights(sources, in_proj):
    older = {
        "self_attn.in_proj.weight": f"self_attn.{in_proj}",
        "self_attn.out_proj.": "self_attn.out_projs.0.",
        "ffn.0": "linear1",
        "ffn.2": "linear2",
        "parametrizations.weight.original0": "weight_g",
        "parametrizations.weight.original1": "weight_v",
    }

    def respell(tensors):
        for name in list(tensors):
            tensors[re.sub("|".join(older), lambda m: older[m[0]], name)] = tensors.pop(name)

    _, config = read_configs(*sources.values())
    expected = read_codec_weights(sources["codec"], config)
    edit_tensors(sources["codec"], respell)
    assert_same_weights(read_codec_weights(sources["codec"], config), expected)


def setting(*path, value):
    def change(config):
        for key in path[:-1]:
            config = config[key]
        config[path[-1]] = value

    return lambda folder: edit_json(folder / "config.json", change)


def write(name, text):
    return lambda folder: (folder / name).write_text(text)


@pytest.mark.parametrize(
    ("role", "damage", "cause"),
    [
        ("checkpoint", setting("model_type", value="gpt2"), "another architecture"),
        ("checkpoint", setting("gpt2_config", "activation_function", value="relu"), "gelu_new"),
        ("checkpoint", setting("gpt2_config", "n_head", value=5), "gpt2_config/n_head"),
        ("checkpoint", setting("gpt2_config", "n_layer", value=1), "unexpected tensor"),
        ("checkpoint", setting("gpt2_config", "n_layer", value=3), "lacks the tensor"),
        ("checkpoint", setting("gpt2_config", value=None), "gpt2_config"),
        ("checkpoint", setting("audio_end_token_id", value=11), "audio_end_token_id"),
        ("checkpoint", write("tokenizer.model", "version https://git-lfs.github.com/"), "LFS"),
        ("checkpoint", write("tokenizer.model", "not one"), "SentencePiece"),
        ("checkpoint", write("tokenizer.model", ""), "BPE"),
        ("codec", setting("quantizer_kwargs", "num_quantizers", value=32), "16 codebooks"),
        ("codec", setting("encoder_kwargs", 1, "causal", value=False), "encoder_kwargs/1/causal"),
        ("codec", setting("decoder_kwargs", 0, "patch_size", value=2), "patch sizes"),
        ("codec", write("model.safetensors", "version https://git-lfs.github.com/"), "LFS"),
    ],
)
def test_a_wrong_checkpoint_is_refused_with_its_cause(sources, tmp_path, role, damage, cause):
    damage(sources[role])
    with pytest.raises(CheckpointError, match=cause):
        moss_tts_coreml.build(tmp_path / "out", **sources)
    assert not (tmp_path / "out").exists()
