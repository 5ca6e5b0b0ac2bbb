from types import SimpleNamespace

import pytest
from zenz_support import CONTEXT, write_random_checkpoint

import zenz_coreml


@pytest.fixture(scope="session")
def random(tmp_path_factory):
    """A random checkpoint, its model in transformers, and its bundle with all four variants."""
    checkpoint = tmp_path_factory.mktemp("random") / "checkpoint"
    model = write_random_checkpoint(checkpoint)
    bundle = zenz_coreml.build(
        checkpoint.with_name("bundle"), checkpoint=checkpoint, context=CONTEXT
    )
    return SimpleNamespace(checkpoint=checkpoint, model=model, bundle=bundle)


@pytest.fixture(scope="session")
def fixed(random):
    out = random.bundle.with_name("fixed")
    options = {"context": 128, "shapes": "fixed", "only": "stateful-fp16"}
    return zenz_coreml.build(out, checkpoint=random.checkpoint, **options)


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    out = tmp_path_factory.mktemp("toy") / "bundle"
    return zenz_coreml.build(out, stand_in=True, only="stateful-fp16")


@pytest.fixture
def pipeline(toy):
    return zenz_coreml.Pipeline(toy)
