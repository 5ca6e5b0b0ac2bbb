"""Where an engine keeps what it compiles: packages on a Mac, and kernels on Linux."""

import os
from pathlib import Path

import platformdirs


def compiled_cache() -> Path:
    return Path(os.environ.get("MLPROGRAM_CACHE") or platformdirs.user_cache_path("mlprogram"))
