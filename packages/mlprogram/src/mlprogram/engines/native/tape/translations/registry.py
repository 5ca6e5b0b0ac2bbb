"""The table of translations.

A translation takes the arguments of its op's NumPy handler, with Tensors for arrays and with the
handler's defaults filled in. It raises NotImplementedError for a form that it leaves to NumPy, and
ValueError for arguments that do not fit: the kernels check no size.
"""

from collections.abc import Callable
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])

TRANSLATIONS: dict[str, Callable[..., Any]] = {}


def translation(function: _Function) -> _Function:
    TRANSLATIONS[function.__name__] = function
    return function


def axis_of(axis: int, rank: int) -> int:
    """From 0. One out of range is an IndexError."""
    return range(rank)[axis]
