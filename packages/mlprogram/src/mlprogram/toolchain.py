"""coremltools itself, for the few jobs that need more than its protobuf classes."""

import importlib
import logging
import warnings
from types import ModuleType


def import_coremltools() -> ModuleType:
    """Import coremltools without its warnings about libraries and versions that we do not use."""
    logging.getLogger("coremltools").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return importlib.import_module("coremltools")
