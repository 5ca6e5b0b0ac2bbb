"""Python imports this as it starts, since `python -m mlprogram` puts its folder on the path."""

import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path
from typing import Any, cast

# This file hides any other of its name, such as a distribution's or a coverage tool's.
sys.path[:] = [each for each in sys.path if Path(each) != Path(__file__).parent]
if (_hidden := importlib.machinery.PathFinder.find_spec("sitecustomize")) and _hidden.loader:
    _hidden.loader.exec_module(importlib.util.module_from_spec(_hidden))

if importlib.util.find_spec("mlprogram"):  # a child process may be another environment's Python
    from mlprogram.coremltools_patch import ENGINE_VARIABLE, ENGINES, patch_coremltools

    patch_coremltools(engine=cast(Any, os.environ.get(ENGINE_VARIABLE, ENGINES[0])))
