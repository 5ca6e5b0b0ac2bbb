"""MIL ops in the kernels' terms. The modules mirror `mlprogram.ops`; importing one registers it."""

from mlprogram.engines.native.tape.translations import (  # noqa: F401
    elementwise,
    linear,
    reduction,
    shaping,
    slicing,
)
from mlprogram.engines.native.tape.translations.registry import TRANSLATIONS

__all__ = ["TRANSLATIONS"]
