"""Runs each layer once in emulated fp16, and scales down the projections that come near overflow.

The Neural Engine's products overflow at 32768, and the published model's residual reaches 1.3e4.
Only those that need it are scaled: that costs two ops, and the smallest terms of a sum.
"""

import logging
import math
from collections.abc import Mapping

import numpy as np

import mlprogram
from coreml_model_kit.converter import Function, Input, State, Tensor, save_package
from coreml_model_kit.scratch import scratch_folder
from mlprogram.types import Array
from omnivoice_coreml.contract import AUDIO_MASK, INPUT_IDS, VALID, Bucket
from omnivoice_coreml.converter.step import Layer, Step

CEILING = 2.0**12
"""An eighth of the limit, to leave room for other inputs than the sample, and partial sums."""

_LEAST_SCALE = 2.0**-8
_PRODUCTS = ("conv", "matmul")

_log = logging.getLogger(__name__)


def fit_projections(step: Step, bucket: Bucket, inputs: Mapping[str, Array]) -> None:
    """`inputs` are those of one call. One layer at a time is saved and loaded."""
    ids, is_audio = inputs[INPUT_IDS][0], inputs[AUDIO_MASK][0, :, None] > 0
    rows = ids.clip(max=step.config.mask_id) + step.offsets[:, None]
    audio = step.audio_embeddings[rows].sum(0, np.float32)
    x = np.where(is_audio, audio, step.embed_tokens[ids[0]]).T[None, :, None]
    for index, layer in enumerate(step.layers):
        y, trace = _run(step, layer, bucket, x, inputs[VALID])
        while _scale_down(layer, trace):  # a partial sum is seen only up to its first overflow
            y, trace = _run(step, layer, bucket, x, inputs[VALID])
        for each in layer.projections:
            if each.scale < 1:
                _log.info("Scaling layer %d's %s by 1/%d", index, each.name, 1 / each.scale)
        if trace.faults:
            fault = trace.faults[0]
            message = (
                "Layer %d does not fit fp16, and `verify --engine numpy-fp16` will fail: %s, %s."
            )
            _log.warning(message, index, fault.message, fault.found)
            return  # the later layers would see only its infinities
        x = y


def _run(
    step: Step, layer: Layer, bucket: Bucket, x: Array, valid: Array
) -> tuple[Array, mlprogram.Trace]:
    def forward(inputs: Mapping[str, Tensor], _: Mapping[str, State]) -> dict[str, Tensor]:
        return {"y": layer(inputs["x"], *step.positions(inputs[VALID], bucket))}

    given = {"x": x, VALID: valid}
    inputs = {name: Input("fp16", array.shape) for name, array in given.items()}
    with scratch_folder() as scratch:
        path = scratch / "layer.mlpackage"
        save_package(path, Function(inputs=inputs, forward=forward), optimize=False)
        trace = mlprogram.Trace()
        return mlprogram.load(path, trace=trace).predict(given)["y"], trace


def _scale_down(layer: Layer, trace: mlprogram.Trace) -> bool:
    """Whether any scale changed."""
    products = [peak for peak in trace.peaks if peak.type in _PRODUCTS]
    before = [each.scale for each in layer.projections]
    for each in layer.projections:
        peak = max(p.value for p in products if (p.layer or "").endswith(each.name))
        if CEILING < peak < math.inf:
            each.scale = max(each.scale / 2 ** math.ceil(math.log2(peak / CEILING)), _LEAST_SCALE)
    return before != [each.scale for each in layer.projections]
