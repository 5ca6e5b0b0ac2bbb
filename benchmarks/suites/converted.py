"""Other people's models, converted from torch by coremltools with its defaults."""

from collections.abc import Callable
from statistics import median
from typing import Any

import numpy as np

import mlprogram
from benchmarks.rows import Jobs, Row, Sample, Side
from benchmarks.workspace import Workspace, appearing_whole
from coreml_model_kit.jobs.benchmark import timed
from mlprogram.toolchain import import_coremltools
from mlprogram.types import Array

_IMAGE, _CALLS = (1, 3, 224, 224), 5
_MODELS = {
    "resnet": ("ResNet-50", "microsoft/resnet-50", _IMAGE),
    "mobilenet": ("MobileNetV2", None, _IMAGE),  # with random weights
    "vit": ("ViT-B/16", "google/vit-base-patch16-224", _IMAGE),
    "whisper": ("Whisper base's encoder", "openai/whisper-base", (1, 80, 3000)),
}


def _network(name: str) -> Any:
    import torch
    import transformers

    torch.manual_seed(0)
    if repository := _MODELS[name][1]:
        model = transformers.AutoModel.from_pretrained(repository, dtype=torch.float32)
    else:
        model = transformers.MobileNetV2Model(transformers.MobileNetV2Config())
        with torch.no_grad():  # the norms need statistics, or the features vanish
            for _ in range(3):
                model(torch.randn(_IMAGE))

    class Features(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = model.encoder if name == "whisper" else model

        def forward(self, x: Any) -> Any:
            return self.model(x)[0]

    return Features().eval()


def _input(name: str) -> Array:
    return np.random.default_rng(0).standard_normal(_MODELS[name][2], np.float32)


def ours(workspace: Workspace, name: str) -> Jobs:
    package, x = workspace.root / "converted" / f"{name}.mlpackage", _input(name)
    if not package.exists():
        import torch

        program = torch.export.export(_network(name), (torch.from_numpy(x),)).run_decompositions({})
        with appearing_whole(package) as partial:
            import_coremltools().convert(program, skip_model_load=True).save(str(partial))
    model = mlprogram.load(package, engine=workspace.engine)
    return _jobs(lambda: next(iter(model.predict({"x": x}).values())))


def upstream(workspace: Workspace, name: str) -> Jobs:
    import torch

    network, x = _network(name), torch.from_numpy(_input(name))
    return _jobs(torch.inference_mode()(lambda: network(x).numpy()))


def _jobs(predict: Callable[[], Array]) -> Jobs:
    def run() -> Sample:
        outputs, seconds = zip(*(timed(predict) for _ in range(_CALLS)), strict=True)
        return Sample({"seconds": median(seconds)}, outputs[0].reshape(1, -1))

    predict()
    return {"predict": run}


ROWS = [
    Row(
        f"converted-{name}",
        f"{title}, one call",
        Side(f"ours, {title}", ours, (name,)).job("predict", label="ours"),
        Side(f"torch, {title}", upstream, (name,)).job("predict", label="torch fp32"),
        1.25,
    )
    for name, (title, _, _) in _MODELS.items()
]
