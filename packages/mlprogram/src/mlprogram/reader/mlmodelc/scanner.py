"""A place in a program's text. It only moves forward, so parsing is linear in the file."""

import re
from collections.abc import Iterator

from mlprogram.errors import PackageError, damaged

MAX_DEPTH = 16
"""Of blocks and types within each other. Apple's own function attributes reach 5."""

NAME = r"[A-Za-z_][A-Za-z0-9_@]*+"

_SPACE = re.compile(r"[ \t\r\n]*+")
_NAME = re.compile(rf"({NAME})[ \t\r\n]*+")
_FOUND = re.compile(r"-?\w[-+.\w]{0,23}|.", re.DOTALL)


class Scanner:
    """`at` is always past any white space."""

    def __init__(self, text: str, where: object, at: int = 0) -> None:
        self.text = text
        self.where = where
        self.move_to(at)
        self._depth = 0

    def move_to(self, at: int) -> None:
        self.at: int = _SPACE.match(self.text, at).end()  # type: ignore[union-attr]

    def sees(self, symbols: str | tuple[str, ...]) -> bool:
        return self.text.startswith(symbols, self.at)

    def take(self, symbol: str) -> bool:
        if found := self.text.startswith(symbol, self.at):
            self.move_to(self.at + len(symbol))
        return found

    def expect(self, *symbols: str) -> None:
        for symbol in symbols:
            if not self.take(symbol):
                raise self.unexpected(f"`{symbol}`")

    def match(self, pattern: re.Pattern[str], what: str) -> str:
        if (found := pattern.match(self.text, self.at)) is None:
            raise self.unexpected(what)
        self.move_to(found.end())
        return found[0]

    def name(self) -> str:
        if (found := _NAME.match(self.text, self.at)) is None:
            raise self.unexpected("a name")
        self.at = found.end()
        return found[1]

    def items(self, closing: str) -> Iterator[None]:
        """Yields before each item of a list with commas, and then takes its closing bracket."""
        if self.take(closing):
            return
        yield
        while self.take(","):
            yield
        if not self.take(closing):
            raise self.unexpected(f"`,` or `{closing}`")

    def descend(self) -> None:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise self.error(f"blocks or types are nested more than {MAX_DEPTH} deep")

    def ascend(self) -> None:
        self._depth -= 1

    def unexpected(self, expected: str, at: int | None = None) -> PackageError:
        found = _FOUND.match(self.text, self.at if at is None else at)
        what = repr(found[0]) if found else "the end of the file"
        return self.error(f"expected {expected}, found {what}", at)

    def error(self, what: str, at: int | None = None) -> PackageError:
        at = self.at if at is None else at
        line, column = self.text.count("\n", 0, at) + 1, at - self.text.rfind("\n", 0, at)
        return damaged(self.where, f"line {line}, column {column}: {what}")
