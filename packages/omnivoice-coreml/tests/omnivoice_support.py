"""Small things that OmniVoice's tests share."""

import json
from unittest import mock

import numpy as np
from safetensors.numpy import load_file, save_file

import omnivoice_coreml
from coreml_model_kit.converter.graph.package import Function, Input, save_package

MASK = 1024
RATE, HOP = 24_000, 960
LLAMA_TEXT = "META LLAMA 3 COMMUNITY LICENSE AGREEMENT\n(a test's placeholder)\n"
BOSON_TEXT = (
    "BOSON HIGGS AUDIO 2 COMMUNITY LICENSE AGREEMENT\nSee the Meta Llama 3 Community License.\n"
)


def build(out, **options):
    """Without compiled models, which few tests need. The manual's build has them."""
    with mock.patch("coreml_model_kit.jobs.build.compile_graphs"):
        return omnivoice_coreml.build(out, **options)


def random_codes(frames, seed=0, masked=0.0):
    random = np.random.default_rng(seed)
    codes = random.integers(MASK, size=(8, frames), dtype=np.int32)
    return np.where(random.random(codes.shape) < masked, MASK, codes).astype(np.int32)


def voice_document(name, frames=40, **changes):
    """With the published voices' keys."""
    source = {"kind": "recording", "reader": "a test", "clip_seconds": [1.5, 3.1], "license": "CC0"}
    tokens = random_codes(frames, seed=frames).tolist()
    document = {"name": name, "text": "Eu leio assim, às sete.", "rms": 0.06, "tokens": tokens}
    return document | {"source": source} | changes


def write_voice(folder, name, frames=40, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{name}.json"
    path.write_text(
        json.dumps(voice_document(name, frames, **changes), ensure_ascii=False), "utf-8"
    )
    return path


def change_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def change_json(path, change):
    document = json.loads(path.read_bytes())
    change(document)
    path.write_text(json.dumps(document))


def save_graph(path, forward, **shapes):
    """A package of `forward(*inputs) -> y`, with fp16 inputs of these shapes."""
    inputs = {name: Input("fp16", shape) for name, shape in shapes.items()}
    function = Function(inputs=inputs, forward=lambda given, _: {"y": forward(*given.values())})
    save_package(path, function, optimize=False)
    return path


def rules(findings):
    """The ids of all that is worse than a note."""
    return {finding.rule for finding in findings if finding.severity != "note"}


def bursts(pattern, seed=0):
    """Noise and near silence in turn, from (seconds, level) pairs."""
    random = np.random.default_rng(seed)
    pieces = [level * random.standard_normal(round(seconds * RATE)) for seconds, level in pattern]
    return np.concatenate(pieces).astype(np.float32)
