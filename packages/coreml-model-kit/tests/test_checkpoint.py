import json
from dataclasses import make_dataclass

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from coreml_model_kit.checkpoint.config import Fields, read_config
from coreml_model_kit.checkpoint.random import write_random_safetensors
from coreml_model_kit.checkpoint.tensors import Tensors
from coreml_model_kit.errors import CheckpointError

WEIGHTS = {"a.weight": torch.linspace(-3, 3, 12).reshape(4, 3), "a.bias": torch.linspace(1, 2, 4)}


def single(folder, weights):
    save_file(weights, folder / "model.safetensors")


def sharded(folder, weights):
    places = {name: f"model-{n}.safetensors" for n, name in enumerate(weights)}
    for name, file in places.items():
        save_file({name: weights[name]}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def pickled(folder, weights):
    torch.save(weights, folder / "pytorch_model.bin")


def sharded_pickles(folder, weights):
    places = {name: f"pytorch_model-{n}.bin" for n, name in enumerate(weights)}
    for name, file in places.items():
        torch.save({name: weights[name]}, folder / file)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))


def linked(folder, weights):
    save_file(weights, folder / "blob")
    (folder / "model.safetensors").symlink_to("blob")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("write", [single, sharded, pickled, sharded_pickles, linked])
def test_every_layout_and_dtype_reads_as_float32(tmp_path, write, dtype):
    write(tmp_path, {name: tensor.to(dtype) for name, tensor in WEIGHTS.items()})
    tensors, expected = Tensors(tmp_path), WEIGHTS["a.weight"].to(dtype).float().numpy()
    np.testing.assert_array_equal(tensors.read("a.weight", (4, 3)), expected, strict=True)
    np.testing.assert_array_equal(tensors.read("a.weight", (4, 3), slice(1, 3)), expected[1:3])


@pytest.mark.parametrize("write", [single, pickled])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-9], "cut off"),
        (lambda data: b"", "cut off"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, write, damage, message):
    write(tmp_path, WEIGHTS)
    (file,) = tmp_path.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(CheckpointError, match=f"{file.name}.*{message}"):
        Tensors(tmp_path)


def test_a_wrong_part_of_the_hubs_cache_is_explained(tmp_path):
    (snapshot := tmp_path / "snapshots/commit").mkdir(parents=True)
    (snapshot / "config.json").symlink_to("../../blobs/left-behind")
    for folder, cure in ((tmp_path, "a folder in snapshots/"), (snapshot, "left-behind.*cp -RL")):
        with pytest.raises(CheckpointError, match=cure):
            read_config(folder, "gpt2")


def test_a_pickle_that_holds_objects_is_refused(tmp_path):
    pickled(tmp_path, {"a": tmp_path})
    with pytest.raises(CheckpointError, match="more than tensors"):
        Tensors(tmp_path)


def test_missing_misshapen_unused_and_nan_tensors_are_named(tmp_path):
    single(tmp_path, {**WEIGHTS, "bad": torch.tensor([torch.nan])})
    tensors = Tensors(tmp_path)
    with pytest.raises(CheckpointError, match=r"lacks the tensor b\.weight"):
        tensors.read("b.weight", (4, 3))
    with pytest.raises(CheckpointError, match=r"a\.weight of shape \[3, 4\].*found \[4, 3\]"):
        tensors.read("a.weight", (3, 4))
    with pytest.raises(CheckpointError, match="bad holds NaN"):
        tensors.read("bad", (1,))
    with pytest.raises(CheckpointError, match=r"unexpected tensor a\.bias and 1 more"):
        tensors.check_all_used()
    tensors.skip("a.*")
    tensors.check_all_used()


def test_a_number_in_quotes_is_called_text():
    with pytest.raises(CheckpointError, match="positive integer, found the text '64'"):
        Fields({"width": "64"}, "config.json").size("width")


def test_a_config_is_filled_and_checked_by_its_field_names():
    config = make_dataclass("Config", [("width", int), ("eps", float), ("name", str)])
    fields = Fields({"width": 64, "eps": 0.5}, "config.json")
    assert fields.fill(config, name="toy") == config(64, 0.5, "toy")
    with pytest.raises(CheckpointError, match="#/width: expected a positive integer"):
        Fields({"width": 0.5, "eps": 0.5}, "config.json").fill(config, name="toy")


def test_another_architecture_is_named(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(CheckpointError, match="expected model_type gpt2, found llama"):
        read_config(tmp_path, "gpt2")


def test_random_checkpoints_load_in_torch_with_random_norms_and_biases(tmp_path):
    shapes = {"w.weight": (64, 100), "norm.weight": (500,), "norm.bias": (500,)}
    path = tmp_path / "model.safetensors"
    write_random_safetensors(path, shapes, dtype="BF16", given={"offsets": np.arange(3)})
    loaded = load_file(path)
    assert loaded.pop("offsets").tolist() == [0, 1, 2]
    assert {name: tuple(tensor.shape) for name, tensor in loaded.items()} == shapes
    assert [round(tensor.float().std().item(), 1) for tensor in loaded.values()] == [0.1] * 3
