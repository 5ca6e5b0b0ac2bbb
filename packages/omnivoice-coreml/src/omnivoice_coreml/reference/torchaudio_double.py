"""The one function of torchaudio that transformers' Higgs codec calls.

The codec cannot be imported without torchaudio, whose Linux wheel does not load beside a CPU build
of torch. Decoding never calls it. Encoding does, and another filter would give other codes.
"""

import importlib
import math
import sys
from types import ModuleType, SimpleNamespace

import torch

_ZERO_CROSSINGS = 6
_ROLLOFF = 0.99


def resample(waveform: torch.Tensor, orig_freq: int, new_freq: int) -> torch.Tensor:
    """The last axis, through a Hann-windowed sinc with torchaudio's default width and cutoff."""
    common = math.gcd(orig_freq, new_freq)
    down, up = orig_freq // common, new_freq // common
    cutoff = _ROLLOFF * min(up, down) / down  # as a share of the input's bandwidth
    reach = math.ceil(_ZERO_CROSSINGS / cutoff)
    # Each `down` input samples give `up` outputs, and each of those has a kernel of its own.
    centres = torch.arange(up, dtype=torch.float64)[:, None] * down / up
    x = (torch.arange(-reach, down + reach) - centres) * cutoff
    window = torch.cos(torch.pi * x / (2 * _ZERO_CROSSINGS)) ** 2 * (x.abs() < _ZERO_CROSSINGS)
    kernels = (cutoff * torch.sinc(x) * window).to(waveform.dtype)

    padded = torch.nn.functional.pad(waveform, (reach, reach + down))
    outputs = padded.unfold(-1, kernels.shape[1], down) @ kernels.T
    return outputs.flatten(-2)[..., : math.ceil(waveform.shape[-1] * up / down)]


def import_without_torchaudio(name: str) -> ModuleType:
    """Import a module, handing it the double. Later imports get the real torchaudio, if any."""
    if "torchaudio" in sys.modules:
        return importlib.import_module(name)
    # These look for the real one, and must not find the double.
    importlib.import_module("transformers.modeling_utils")
    importlib.import_module("transformers.processing_utils")
    double = sys.modules["torchaudio"] = ModuleType("torchaudio")
    vars(double)["functional"] = SimpleNamespace(resample=resample)
    try:
        return importlib.import_module(name)
    finally:
        del sys.modules["torchaudio"]
