"""8-bit k-means palettes for the matrices of real GPT-2's first block, through to a package."""

import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.rows import Jobs, Row, Sample, Side
from benchmarks.workspace import Workspace
from coreml_model_kit.jobs.benchmark import timed
from mlprogram.engines.numpy.constants import find_constants, materialize
from mlprogram.reader.mlpackage.package import Package
from mlprogram.types import Array

_MATRICES = ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")


def ours(workspace: Workspace) -> Jobs:
    from coreml_model_kit.converter.compression.palette import palettize

    matrices = _read(workspace)
    return _jobs(matrices, lambda path: _save(path, [palettize(each) for each in matrices]))


def stock(workspace: Workspace) -> Jobs:
    from mlprogram.toolchain import import_coremltools

    ct, matrices = import_coremltools(), _read(workspace)
    tools = ct.optimize.coreml
    config = tools.OptimizationConfig(tools.OpPalettizerConfig(mode="kmeans", nbits=8))
    with tempfile.TemporaryDirectory() as scratch:
        _save(dense := Path(scratch, "dense.mlpackage"), matrices)
        model = ct.models.MLModel(
            ct.utils.load_spec(str(dense)),
            weights_dir=str(dense / "Data/com.apple.CoreML/weights"),
            skip_model_load=True,
        )
    return _jobs(matrices, lambda path: tools.palettize_weights(model, config).save(str(path)))


def _read(workspace: Workspace) -> list[Array]:
    from safetensors import safe_open

    with safe_open(workspace.gpt2() / "model.safetensors", "numpy") as file:
        return [file.get_tensor(f"h.0.{name}.weight").astype(np.float16) for name in _MATRICES]


def _save(path: Path, weights: list[Any]) -> None:
    from coreml_model_kit.converter.graph.layers import linear
    from coreml_model_kit.converter.graph.package import Function, Input, save_package

    def forward(inputs: Mapping[str, Any], _: Any) -> dict[str, Any]:
        return {f"y{i}": linear(inputs[f"x{i}"], weight) for i, weight in enumerate(weights)}

    inputs = {f"x{i}": Input("fp16", (1, weight.shape[1])) for i, weight in enumerate(weights)}
    save_package(path, Function(inputs=inputs, forward=forward))


def _jobs(matrices: list[Array], compress: Callable[[Path], None]) -> Jobs:
    def run() -> Sample:
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, "palettized.mlpackage")
            _, seconds = timed(lambda: compress(path))
            function = Package(path).function("main")
            constants = find_constants(function)
            palettes = (op for op in function.body.ops if op.type == "constexpr_lut_to_dense")
            saved = [materialize(constants[op.outputs[0].name]) for op in palettes]
        by_shape = {each.shape: each for each in saved}  # the four shapes differ
        error = sum(np.square(by_shape[m.shape] - m, dtype=float).sum() for m in matrices)
        return Sample({"seconds": seconds, "squared_error": float(error)})

    run()  # both sides import a good deal at first use
    return {"palettize": run}


_OURS, _STOCK = Side("coreml-model-kit", ours), Side("coremltools", stock)

ROWS = [
    Row(
        name,
        work,
        _OURS.job("palettize", measure),
        _STOCK.job("palettize", measure),
        goal,
        rounds=2,
    )
    for name, work, measure, goal in (
        ("palette", "8-bit palettization", "seconds", 0.1),
        ("palette-error", "Its squared error", "squared_error", 1.01),
    )
]
