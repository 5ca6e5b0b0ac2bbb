"""KL against the whole download's megabytes, as an SVG with a panel for each kind of text."""

import math

from benchmarks.chart import document, text
from benchmarks.quality.measure import Figures

_LEFT, _TOP, _WIDTH, _HEIGHT, _GAP = 56, 56, 400, 380, 80  # pixels
_LINE, _LABEL = 12, 140  # the height of a label, and how far right of its dot it may reach
_COLOURS = {"ours": "#2a7f62", "llama.cpp": "#c2571a"}


def draw(points: list[Figures], kinds: list[str], model: str) -> str:
    shown = sorted((p for p in points if p["side"] in _COLOURS), key=lambda point: point["bytes"])
    powers = [math.log10(point[kind]["mean_kl"]) for point in shown for kind in kinds]
    decades = range(math.floor(min(powers)), math.ceil(max(powers)) + 1)
    least, most = (shown[end]["bytes"] / 1e6 for end in (0, -1))
    step = 10 ** math.floor(math.log10(most / 2))
    ticks = range(int(least // step) * step, int(most // step + 2) * step, step)
    title = f"{model}: mean KL from fp32. Lower is better. Green is ours, orange llama.cpp."
    parts = [text(12, 22, title)]
    for number, kind in enumerate(kinds):
        parts += _panel(shown, kind, _LEFT + number * (_WIDTH + _GAP), ticks, decades)
    return document(max(len(kinds) * (_WIDTH + _GAP), 720) + _LEFT, _TOP + _HEIGHT + 48, parts)


def _panel(points: list[Figures], kind: str, left: int, ticks: range, decades: range) -> list[str]:
    def x(megabytes: float) -> float:
        return round(left + _WIDTH * (megabytes - ticks[0]) / (ticks[-1] - ticks[0]), 1)

    def y(kl: float) -> float:
        return round(_TOP + _HEIGHT * (decades[-1] - math.log10(kl)) / (len(decades) - 1), 1)

    parts = [
        text(left, _TOP - 10, kind.capitalize()),
        text(left + _WIDTH / 2, _TOP + _HEIGHT + 36, "MB to download", "middle"),
        *(text(x(tick), _TOP + _HEIGHT + 16, str(tick), "middle") for tick in ticks),
    ]
    for kl in (10.0**power for power in decades):
        parts.append(f'<path d="M{left} {y(kl)}h{_WIDTH}" stroke="#dde"/>')
        parts.append(text(left - 6, y(kl) + 4, f"{kl:g}", "end"))
    places = [(x(point["bytes"] / 1e6), y(point[kind]["mean_kl"]), point) for point in points]
    # Any size between two of these can be built.
    line = " ".join(f"{across},{down}" for across, down, point in places if "goal" in point)
    parts.append(f'<polyline points="{line}" fill="none" stroke="{_COLOURS["ours"]}"/>')
    row = -math.inf  # of the last label. Many types are close, so each label gets a row to itself
    for across, down, point in sorted(places, key=lambda place: place[1]):
        parts.append(f'<circle cx="{across}" cy="{down}" r="4" fill="{_COLOURS[point["side"]]}"/>')
        if point["side"] != "ours":
            row = max(down - 3 * _LINE, row + _LINE)
            dots = (a for a, d, _ in places if abs(d - row) < _LINE and a < across + _LABEL)
            start = max([across + 40, *(each + _LINE for each in dots)])
            parts.append(f'<path d="M{across} {down}L{start:.1f} {row:.1f}" stroke="#ccd"/>')
            parts.append(text(start + 2, row + 4, point["label"]))
        elif "goal" not in point:
            parts.append(text(across - 8, down + 4, point["label"], "end"))
    return parts
