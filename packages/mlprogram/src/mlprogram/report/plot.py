"""Inline SVG along the ops of one function: the frame of any plot, and each op's headroom."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from html import escape

from mlprogram.findings import LEAST_HEADROOM, Peak

_WIDTH, _HEIGHT = 960, 260
LEFT, RIGHT, TOP, BOTTOM = 60, 948, 26, 222
_LEAST, _MOST = -4, 20  # doublings; ops beyond these sit on the edge
COLUMNS = 900
_TICKS = 5
_LABEL = 26  # characters


def headroom_plot(peaks: Sequence[Peak], faulty: Collection[str]) -> str:
    """`faulty` names the ops to draw as faults."""
    return figure("Headroom of each op, in program order", [*_axes(peaks), *_dots(peaks, faulty)])


def figure(label: str, parts: Iterable[str]) -> str:
    attributes = f'viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{label}"'
    return f"<svg {attributes}>{''.join(parts)}</svg>"


def level(y: float, name: str) -> str:
    line = f'<line x1="{LEFT}" x2="{RIGHT}" y1="{y:.1f}" y2="{y:.1f}"/>'
    return f'{line}<text x="{LEFT - 8}" y="{y + 4:.1f}" text-anchor="end">{name}</text>'


def op_ticks(ops: Sequence[tuple[str, str | None]]) -> Iterator[str]:
    """Labels a few of the ops, which are given by name and layer."""
    for index in sorted({len(ops) * tick // _TICKS for tick in range(_TICKS)}):
        x, (op, layer) = x_of(index, len(ops)), ops[index]
        name = layer.split()[1] if layer and " " in layer else layer or op  # "after X" is near X
        yield f'<line x1="{x:.1f}" x2="{x:.1f}" y1="{BOTTOM}" y2="{BOTTOM + 8}"/>'
        yield f'<text x="{x:.1f}" y="{BOTTOM + 22}">{escape(_fitted(name))}</text>'


def _fitted(name: str) -> str:
    """Layers' names differ most from their first number on."""
    if len(name) <= _LABEL:
        return name
    start = re.search(r"[a-zA-Z]*_?\d", name)
    return name[start.start() if start else 0 :][:_LABEL]


def x_of(index: int, count: int) -> float:
    return LEFT + (RIGHT - LEFT) * (index + 0.5) / count


def _y(headroom: float) -> float:
    share = (min(max(headroom, _LEAST), _MOST) - _LEAST) / (_MOST - _LEAST)
    return BOTTOM - (BOTTOM - TOP) * share


def _axes(peaks: Sequence[Peak]) -> Iterator[str]:
    size = f'width="{RIGHT - LEFT}" height="{BOTTOM - _y(0):.1f}"'
    yield f'<rect class="over" x="{LEFT}" y="{_y(0):.1f}" {size}/>'
    yield f'<text x="{LEFT}" y="12">doublings left, from the first op to the last</text>'
    yield (
        f'<text x="{RIGHT}" y="12" text-anchor="end"><tspan class="op">●</tspan> op  '
        f'<tspan class="tight">●</tspan> under {LEAST_HEADROOM} doublings  '
        '<tspan class="fault">●</tspan> fault</text>'
    )
    for height in range(_LEAST, _MOST + 1, 4):
        yield level(
            _y(height), {_LEAST: f"≤{height}", _MOST: f"≥{height}"}.get(height, f"{height}")
        )
    yield from op_ticks([(peak.op, peak.layer) for peak in peaks])


def _dots(peaks: Sequence[Peak], faulty: Collection[str]) -> Iterator[str]:
    """One dot for each op. Where ops outnumber pixels, each column shows its worst."""
    columns: dict[int, tuple[bool, float, int]] = {}
    for index, peak in enumerate(peaks):
        column, rank = index * COLUMNS // len(peaks), (peak.op not in faulty, peak.headroom, index)
        columns[column] = min(rank, columns.get(column, rank))
    for sound, headroom, index in sorted(columns.values(), reverse=True):  # faults on top
        peak = peaks[index]
        kind = "fault" if not sound else "tight" if headroom < LEAST_HEADROOM else "op"
        place = f'cx="{x_of(index, len(peaks)):.1f}" cy="{_y(headroom):.1f}"'
        about = ", ".join(filter(None, (peak.op, peak.type, peak.layer, f"peak {peak.value:.6g}")))
        radius = 2.5 if kind == "op" else 4
        yield f'<circle class="{kind}" {place} r="{radius}"><title>{escape(about)}</title></circle>'
