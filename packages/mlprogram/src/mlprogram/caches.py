"""Where things are kept between runs."""

import os
import sys
from pathlib import Path


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")


def compiled_cache() -> Path:
    """For what an engine compiles: packages on a Mac, and kernels on Linux."""
    if chosen := os.environ.get("MLPROGRAM_CACHE"):
        return Path(chosen)
    root = Path.home() / "Library/Caches" if sys.platform == "darwin" else user_cache()
    return root / "mlprogram"
