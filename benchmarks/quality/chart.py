"""KL against bits, as an SVG with a panel for each kind of text."""

import math

from benchmarks.chart import document, text
from benchmarks.quality.measure import Figures

_LEFT, _TOP, _WIDTH, _HEIGHT, _GAP = 56, 56, 330, 260, 70  # pixels
_BITS = range(3, 10)
_COLOURS = {"ours": "#2a7f62", "llama.cpp": "#c2571a"}


def draw(points: list[Figures], kinds: list[str], model: str) -> str:
    shown = sorted((p for p in points if p["side"] in _COLOURS), key=lambda point: point["bits"])
    powers = [math.log10(point[kind]["mean_kl"]) for point in shown for kind in kinds]
    decades = range(math.floor(min(powers)), math.ceil(max(powers)) + 1)
    title = f"{model}: mean KL from fp32. Lower is better. Green is ours, orange llama.cpp."
    parts = [text(12, 22, title)]
    for number, kind in enumerate(kinds):
        parts += _panel(shown, kind, _LEFT + number * (_WIDTH + _GAP), decades)
    return document(max(len(kinds) * (_WIDTH + _GAP), 720), _TOP + _HEIGHT + 48, parts)


def _panel(points: list[Figures], kind: str, left: int, decades: range) -> list[str]:
    def x(bits: float) -> float:
        return round(left + _WIDTH * (bits - _BITS[0]) / (len(_BITS) - 1), 1)

    def y(kl: float) -> float:
        return round(_TOP + _HEIGHT * (decades[-1] - math.log10(kl)) / (len(decades) - 1), 1)

    parts = [
        text(left, _TOP - 10, kind.capitalize()),
        text(
            left + _WIDTH / 2, _TOP + _HEIGHT + 36, "bits for each weight of the layers", "middle"
        ),
        *(text(x(bits), _TOP + _HEIGHT + 16, str(bits), "middle") for bits in _BITS),
    ]
    for kl in (10.0**power for power in decades):
        parts.append(f'<path d="M{left} {y(kl)}h{_WIDTH}" stroke="#dde"/>')
        parts.append(text(left - 6, y(kl) + 4, f"{kl:g}", "end"))
    for side, colour in _COLOURS.items():
        own = [
            (x(p["bits"]), y(p[kind]["mean_kl"]), p["label"]) for p in points if p["side"] == side
        ]
        if side == "ours":  # any width between two of these can be built
            line = " ".join(f"{across},{down}" for across, down, _ in own)
            parts.append(f'<polyline points="{line}" fill="none" stroke="{colour}"/>')
        for across, down, label in own:
            parts.append(f'<circle cx="{across}" cy="{down}" r="4" fill="{colour}"/>')
            parts += [] if side == "ours" else [text(across + 8, down + 2, label)]
    return parts
