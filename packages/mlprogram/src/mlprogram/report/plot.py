"""Each op's headroom along one function, as inline SVG."""

from collections.abc import Collection, Iterator, Sequence
from html import escape

from mlprogram.findings import Peak

_WIDTH, _HEIGHT = 960, 260
_LEFT, _RIGHT, _TOP, _BOTTOM = 44, 948, 26, 222
_LEAST, _MOST = -4, 20  # doublings; ops beyond these sit on the edge
_TIGHT = 2
_COLUMNS = 900
_TICKS = 5


def headroom_plot(peaks: Sequence[Peak], faulty: Collection[str]) -> str:
    """`faulty` names the ops to draw as faults."""
    parts = "".join([*_axes(peaks), *_dots(peaks, faulty)])
    label = 'role="img" aria-label="Headroom of each op, in program order"'
    return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" {label}>{parts}</svg>'


def _x(index: int, count: int) -> float:
    return _LEFT + (_RIGHT - _LEFT) * (index + 0.5) / count


def _y(headroom: float) -> float:
    share = (min(max(headroom, _LEAST), _MOST) - _LEAST) / (_MOST - _LEAST)
    return _BOTTOM - (_BOTTOM - _TOP) * share


def _axes(peaks: Sequence[Peak]) -> Iterator[str]:
    size = f'width="{_RIGHT - _LEFT}" height="{_BOTTOM - _y(0):.1f}"'
    yield f'<rect class="over" x="{_LEFT}" y="{_y(0):.1f}" {size}/>'
    yield f'<text x="{_LEFT}" y="12">doublings left, from the first op to the last</text>'
    yield (
        f'<text x="{_RIGHT}" y="12" text-anchor="end"><tspan class="op">●</tspan> op  '
        f'<tspan class="tight">●</tspan> under {_TIGHT} doublings  '
        '<tspan class="fault">●</tspan> fault</text>'
    )
    for level in range(_LEAST, _MOST + 1, 4):
        y = _y(level)
        name = {_LEAST: f"≤{level}", _MOST: f"≥{level}"}.get(level, level)
        yield f'<line x1="{_LEFT}" x2="{_RIGHT}" y1="{y:.1f}" y2="{y:.1f}"/>'
        yield f'<text x="{_LEFT - 8}" y="{y + 4:.1f}" text-anchor="end">{name}</text>'
    for index in sorted({len(peaks) * tick // _TICKS for tick in range(_TICKS)}):
        x, peak = _x(index, len(peaks)), peaks[index]
        name = peak.layer if peak.layer and " " not in peak.layer else peak.op
        yield f'<line x1="{x:.1f}" x2="{x:.1f}" y1="{_BOTTOM}" y2="{_BOTTOM + 8}"/>'
        yield f'<text x="{x:.1f}" y="{_BOTTOM + 22}">{escape(name[:24])}</text>'


def _dots(peaks: Sequence[Peak], faulty: Collection[str]) -> Iterator[str]:
    """One dot for each op. Where ops outnumber pixels, each column shows its worst."""
    columns: dict[int, tuple[bool, float, int]] = {}
    for index, peak in enumerate(peaks):
        column, rank = index * _COLUMNS // len(peaks), (peak.op not in faulty, peak.headroom, index)
        columns[column] = min(rank, columns.get(column, rank))
    for sound, headroom, index in sorted(columns.values(), reverse=True):  # faults on top
        peak = peaks[index]
        kind = "fault" if not sound else "tight" if headroom < _TIGHT else "op"
        place = f'cx="{_x(index, len(peaks)):.1f}" cy="{_y(headroom):.1f}"'
        about = ", ".join(filter(None, (peak.op, peak.type, peak.layer, f"peak {peak.value:.6g}")))
        radius = 2.5 if kind == "op" else 4
        yield f'<circle class="{kind}" {place} r="{radius}"><title>{escape(about)}</title></circle>'
