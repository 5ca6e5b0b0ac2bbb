"""Packages that import each public name when it is first used, so that commands start at once."""

import importlib
import sys
from types import ModuleType


def export_lazily(package: str) -> None:
    """Serve the package's `__all__` from the imports in its `if TYPE_CHECKING:` block."""
    sys.modules[package].__class__ = _LazyPackage


class _LazyPackage(ModuleType):
    __all__: list[str]
    _homes: dict[str, str] | None = None

    def __getattr__(self, name: str) -> object:
        if name not in self.__all__:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        self._homes = self._homes or _read_homes(self)
        value = getattr(importlib.import_module(self._homes[name]), name)
        setattr(self, name, value)
        return value

    def __setattr__(self, name: str, value: object) -> None:
        # Python binds each submodule to its package: `build.py` would hide the function `build`.
        if not (name in self.__all__ and isinstance(value, ModuleType)):
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *self.__all__})


def _read_homes(package: ModuleType) -> dict[str, str]:
    """The module that each name is imported from."""
    import ast
    import inspect

    nodes = ast.walk(ast.parse(inspect.getsource(package)))
    imports = (node for node in nodes if isinstance(node, ast.ImportFrom))
    return {alias.name: str(node.module) for node in imports for alias in node.names}
