"""Ways to drive the saved packages, and to vary checkpoints and bundles."""

import json
import shutil

import numpy as np

import mlprogram
from bundle_spec.metrics import cosine

PARITY = 0.99999
REAL_WINDOWS_S = (4.0, 6.0, 8.0, 10.0)


class Graph:
    """A saved package with one state, called by the published names and none of our helpers."""

    def __init__(self, folder, name, engine="numpy"):
        self.model = mlprogram.load(folder / f"{name}.mlpackage", engine=engine)
        self.state = self.model.make_state()

    def __call__(self, **inputs):
        arrays = {name: np.array([value]) for name, value in inputs.items()}
        narrow = {
            name: array.astype(np.float32 if array.dtype.kind == "f" else np.int32)
            for name, array in arrays.items()
        }
        return {name: a[0] for name, a in self.model.predict(narrow, state=self.state).items()}


def decode(folder, codes, engine="numpy", start=0):
    """[frames, 16] -> [frames, 2, 3840]."""
    graph = Graph(folder, "CodecDecoder", engine)
    return np.array([graph(codes=[each], frame=n)["audio"] for n, each in enumerate(codes, start)])


def encode(folder, audio, engine="numpy", start=0):
    """[2, samples] -> [frames, 16]."""
    graph = Graph(folder, "CodecEncoder", engine)
    return np.array(
        [graph(audio=a, frame=n)["codes"][0] for n, a in enumerate(frames_of(audio), start)]
    )


def frames_of(audio):
    """[2, samples] -> [frames, 2, 3840]."""
    return audio.reshape(2, -1, 3840).transpose(1, 0, 2)


def worst_cosine(found, expected):
    return np.min([cosine(a, b) for a, b in zip(found, expected, strict=True)])


def copy(source, target):
    """A copy that can be changed, though the source is read-only."""
    shutil.copytree(source, target, copy_function=shutil.copyfile)
    target.chmod(0o755)
    return target


def edit_json(path, change):
    value = json.loads(path.read_text())
    change(value)
    path.write_text(json.dumps(value))


def use_real_windows(config):
    for side, windows in (("encoder", REAL_WINDOWS_S), ("decoder", REAL_WINDOWS_S[::-1])):
        for stage, seconds in zip(config[f"{side}_kwargs"][1::2], windows, strict=True):
            stage["context_duration"] = seconds
