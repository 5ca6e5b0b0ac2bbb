"""Packages that import each public name when it is first used, so that commands start at once."""

import importlib
import sys
from types import ModuleType


def export_lazily(package: str, names_by_module: dict[str, list[str]]) -> None:
    """Serve these names from `package`. Type checkers need its `if TYPE_CHECKING:` imports too."""
    module = sys.modules[package]
    vars(module)["_homes"] = {n: home for home, names in names_by_module.items() for n in names}
    module.__class__ = _LazyPackage


class _LazyPackage(ModuleType):
    _homes: dict[str, str]

    def __getattr__(self, name: str) -> object:
        if name not in self._homes:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        value = getattr(importlib.import_module(self._homes[name], self.__name__), name)
        setattr(self, name, value)
        return value

    def __setattr__(self, name: str, value: object) -> None:
        # Python binds each submodule to its package: `build.py` would hide the function `build`.
        if not (name in self._homes and isinstance(value, ModuleType)):
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *self._homes})
