"""The page about a comparison: the worst ops, and both errors along each function."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from html import escape

from mlprogram.findings import OpDifference
from mlprogram.report import Markup, table, tag, verdict
from mlprogram.report.plot import BOTTOM, COLUMNS, LEFT, RIGHT, TOP, figure, level, op_ticks, x_of

_WORST = 10
_MARKED = 3
_MOST_DECADES = 8


def percent(error: float) -> str:
    return f"{100 * error:.3g}%" if error < 9 else f"{error:.3g}x" if error < math.inf else "inf"


def comparison_sections(
    ops: Sequence[OpDifference], outputs: Mapping[str, float], unpaired: int
) -> Iterator[Markup]:
    """`ops` has the worst own error first."""
    yield tag(
        "p",
        "An op's own error is what it gets wrong on the reference's inputs. Its accumulated error "
        "includes all that went wrong before it. Both are shares of the reference's RMS.",
    )
    worst = [op for op in ops[:_WORST] if op.own_error]
    yield tag("h2", "Worst own error")
    if worst:
        rows = (
            (
                tag("code", op.where),
                op.type,
                op.layer or "",
                percent(op.own_error),
                percent(op.accumulated_error),
            )
            for op in worst
        )
        yield table(("Op", "Type", "Layer", "Own", "Accumulated"), rows)
    else:
        yield tag("p", verdict("No op differs", passed=True), " on these inputs.")
    by_function: dict[str, list[OpDifference]] = defaultdict(list)
    for op in sorted(ops, key=lambda op: op.position):
        by_function[op.where.rpartition(":")[0]].append(op)
    yield tag("h2", "Along the graph")
    yield tag("p", "An op with no error of its own has no dot. Point at a dot for its op.")
    for name, group in by_function.items():
        plot = _error_plot(group, worst[:_MARKED])
        yield tag("section", tag("h3", name), tag("div", Markup(plot), class_="scroll"))
    yield tag("h2", "Outputs")
    yield table(("Output", "Error"), ((tag("code", k), percent(v)) for k, v in outputs.items()))
    yield tag("footer", f"{len(ops):,} ops were compared; {unpaired:,} had no counterpart.")


def _error_plot(ops: Sequence[OpDifference], marked: Sequence[OpDifference]) -> str:
    errors = [e for op in ops for e in (op.own_error, op.accumulated_error) if 0 < e < math.inf]
    high = math.floor(math.log10(max(errors, default=0.5))) + 1
    low = max(math.floor(math.log10(min(errors, default=0.005))), high - _MOST_DECADES)

    def y_of(error: float) -> float:
        decade = min(max(math.log10(error), low), high) if error else low
        return BOTTOM - (BOTTOM - TOP) * (decade - low) / (high - low)

    parts = [
        f'<text x="{LEFT}" y="12">error, from the first op to the last</text>',
        f'<text x="{RIGHT}" y="12" text-anchor="end"><tspan class="tight">━</tspan> accumulated  '
        '<tspan class="op">●</tspan> own  <tspan class="fault">●</tspan> worst own</text>',
        *(level(y_of(10.0**decade), _decade(decade)) for decade in range(low, high + 1)),
        *op_ticks([(op.where.rpartition(":")[2], op.layer) for op in ops]),
    ]
    # Where ops outnumber pixels, each column shows its worst.
    columns: dict[int, list[tuple[float, OpDifference]]] = defaultdict(list)
    for index, op in enumerate(ops):
        columns[index * COLUMNS // len(ops)].append((x_of(index, len(ops)), op))
    line = (max(each, key=lambda at: at[1].accumulated_error) for each in columns.values())
    points = " ".join(f"{x:.1f},{y_of(op.accumulated_error):.1f}" for x, op in line)
    parts.append(f'<polyline points="{points}"/>')
    dots = (max(each, key=lambda at: at[1].own_error) for each in columns.values())
    for x, op in sorted(dots, key=lambda at: at[1].own_error):
        if op.own_error:
            kind, radius = ("fault", 4) if op in marked else ("op", 2.5)
            about = ", ".join(filter(None, (op.where, op.layer, f"own {percent(op.own_error)}")))
            place = f'cx="{x:.1f}" cy="{y_of(op.own_error):.1f}" r="{radius}"'
            parts.append(f'<circle class="{kind}" {place}><title>{escape(about)}</title></circle>')
    return figure("Own and accumulated error of each op, in program order", parts)


def _decade(power: int) -> str:
    return f"{10.0 ** (power + 2):g}%" if -4 <= power <= 0 else f"1e{power}"
