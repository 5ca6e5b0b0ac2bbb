"""A replica of the published bundle: no bundle.json, context 128, the last row only, no rewind."""

import shutil

import pytest

from bundle_spec import BundleError
from coreml_model_kit.converter.graph import layers
from coreml_model_kit.converter.graph.package import Function, Input, Range, save_package
from coreml_model_kit.converter.graph.state import KVCache
from zenz_coreml import Pipeline, stand_in
from zenz_coreml.converter.checkpoint import Config, read_weights
from zenz_coreml.converter.graphs import GPT2


@pytest.fixture(scope="module")
def replica(toy, tmp_path_factory):
    checkpoint, folder = tmp_path_factory.mktemp("toy"), tmp_path_factory.mktemp("published")
    stand_in.write_checkpoint(checkpoint)
    config = Config.read(checkpoint)
    weights = read_weights(checkpoint, config, 128)

    def forward(inputs, states):
        ids, start = inputs["input_ids"], states["pastLen"].read().astype("int32")
        end, positions = start + ids.length(1), start + layers.arange(ids.length(1))
        states["pastLen"].write(end)
        cache = KVCache(states["keyCache"], states["valueCache"], start, end)
        mask = layers.causal_mask(positions, layers.arange(128))
        return {"logits": GPT2(config, weights, weights)(ids, positions, mask, cache)[:, -1:]}

    row, cache = Input("int32", (1, Range(1, 128))), (2, 1, 4, 128, 16)
    function = Function(
        inputs={"input_ids": row, "attention_mask": row},
        states={"keyCache": cache, "valueCache": cache, "pastLen": (1,)},
        forward=forward,
    )
    save_package(folder / "Artifacts/stateful/zenz-stateful-8bit.mlpackage", function)
    shutil.copytree(toy / "tokenizer", folder / "tokenizer")
    (folder / "hf_manifest.json").write_text('{"fields": "unknown"}')
    return folder


def test_it_gives_what_our_bundle_gives_by_replaying(replica, pipeline):
    published = Pipeline(replica)
    assert published.variant == "stateful-8bit"
    for reading in ("にほん", "にほんご", "とうきょう"):
        assert published.convert(reading).text == pipeline.convert(reading).text
    before = published.computed_tokens
    assert published.check("にほんご", "日本後").prefix == "日本語".encode()
    assert published.computed_tokens - before == len(published._prompt("にほんご", {})) + 5


def test_a_folder_with_no_package_is_named(tmp_path):
    with pytest.raises(BundleError, match="expected a zenz bundle"):
        Pipeline(tmp_path)
