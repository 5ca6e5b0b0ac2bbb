from types import SimpleNamespace

import pytest
from llm_support import IDS, build, upstream_logits, write_checkpoint

import llm_coreml


@pytest.fixture(scope="session")
def random(tmp_path_factory):
    """A 16-bit bundle of a random Llama, and transformers' logits for `IDS`."""
    checkpoint = tmp_path_factory.mktemp("random") / "checkpoint"
    model = write_checkpoint(checkpoint)
    logits = upstream_logits(model, IDS)
    return SimpleNamespace(
        checkpoint=checkpoint, model=model, bundle=build(checkpoint), logits=logits
    )


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    return llm_coreml.build(tmp_path_factory.mktemp("toy") / "a toy", stand_in=True, context=512)
