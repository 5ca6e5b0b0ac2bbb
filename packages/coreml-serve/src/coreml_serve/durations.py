"""How long a model stays loaded, as Ollama spells it."""

import math
import re

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_NUMBER = r"(?:\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})"
_TERM = re.compile(rf"({_NUMBER})({'|'.join(_UNITS)})")
_DURATION = re.compile(rf"[-+]?(?:{_NUMBER}|(?:{_TERM.pattern}){{1,7}})")
_FOR_EVER = 100 * 365 * 24 * 3600

EXPECTED = "seconds, or a duration such as 5m or 1h30m"


def seconds(value: object) -> float | None:
    """None if it is no duration. A negative one is for ever."""
    if isinstance(value, str) and _DURATION.fullmatch(value):
        terms = [float(number) * _UNITS[unit] for number, unit in _TERM.findall(value)]
        value = sum(terms) * (-1 if value[0] == "-" else 1) if terms else float(value)
    if not isinstance(value, int | float) or isinstance(value, bool):
        return None
    return value if 0 <= value < _FOR_EVER else math.inf
