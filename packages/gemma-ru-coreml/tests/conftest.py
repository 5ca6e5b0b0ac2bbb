from types import SimpleNamespace

import pytest
from gemma_support import BLOCK, CONTEXT, load_upstream, small_config, write_checkpoint

import gemma_ru_coreml


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("random") / "checkpoint")


@pytest.fixture(scope="session")
def random(checkpoint):
    """An uncompressed, pruned bundle of a random checkpoint, and that model in transformers."""
    options = {"context": CONTEXT, "prefill_length": BLOCK, "vocab_size": 900}
    bundle = gemma_ru_coreml.build(
        checkpoint.with_name("bundle"), checkpoint=checkpoint, compression="none", **options
    )
    return SimpleNamespace(checkpoint=checkpoint, model=load_upstream(checkpoint), bundle=bundle)


@pytest.fixture(scope="session")
def compressed(tmp_path_factory):
    """Another shape of model: two KV heads, and three chunks with state."""
    config = small_config("SFSF", num_kv_shared_layers=1, num_key_value_heads=2, head_dim=32)
    checkpoint = write_checkpoint(tmp_path_factory.mktemp("compressed") / "checkpoint", config)
    options = {"context": CONTEXT, "prefill_length": 4, "prefill_chunks": "stateful"}
    return gemma_ru_coreml.build(
        checkpoint.with_name("bundle"), checkpoint=checkpoint, head="int8", **options
    )


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    out = tmp_path_factory.mktemp("toy") / "пакет с пробелом"
    return gemma_ru_coreml.build(out, stand_in=True, context=128, prefill_length=16)


@pytest.fixture(scope="session")
def loaded_toy(toy):
    return gemma_ru_coreml.Pipeline(toy, engine="numpy")


@pytest.fixture
def pipeline(loaded_toy):
    loaded_toy.reset()
    return loaded_toy
