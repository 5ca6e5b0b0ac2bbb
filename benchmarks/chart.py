"""The timed comparisons as an SVG bar chart."""

from html import escape

from benchmarks.results import Result

_LEFT, _UNIT, _TOP, _PITCH = 460, 300, 44, 26  # pixels; a bar of `_UNIT` is the peer's time
_LONGEST = 1.5
_FASTER, _SLOWER = "#2a7f62", "#c2571a"


def draw(results: list[Result], machine: str) -> str:
    shown = [
        (result, result.ratio)
        for result in results
        if result.ratio and result.measure.endswith("seconds") and (result.goal or 1) <= 1
    ]
    width, height = _LEFT + _LONGEST * _UNIT + 90, _TOP + _PITCH * len(shown) + 34
    parts = [
        text(12, 22, "Our time as a share of the peer's. Shorter is faster."),
        text(12, height - 10, machine),
        text(_LEFT + _UNIT, _TOP - 8, "peer", "middle"),
        f'<path d="M{_LEFT + _UNIT} {_TOP - 4}V{height - 30}" stroke="#aab" stroke-dasharray="3"/>',
    ]
    for index, (result, ratio) in enumerate(shown):
        top, length = _TOP + _PITCH * index, min(ratio, _LONGEST) * _UNIT
        box = f'x="{_LEFT}" y="{top}" width="{length:.1f}" height="18"'
        label = f"{ratio:.2g}"
        parts += [
            text(_LEFT - 10, top + 14, f"{result.work} / {result.beside}", "end"),
            f'<rect {box} fill="{_FASTER if ratio < 1 else _SLOWER}"/>',
            text(_LEFT + _LONGEST * _UNIT + 8, top + 14, label),
        ]
    return document(width, height, parts)


def document(width: float, height: float, parts: list[str]) -> str:
    size = f'width="{width:.0f}" height="{height}"'
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    )
    return "\n".join([opening, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return (
        f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(words, quote=False)}</text>'
    )
