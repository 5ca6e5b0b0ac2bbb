"""What `compare` found."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from mlprogram.findings import OpDifference
from mlprogram.report import write_page
from mlprogram.report.comparison import comparison_sections
from mlprogram.types import StrPath


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """`ops` has the worst own error first, and `outputs` the error of each output.

    `unpaired` names the candidate's ops that the reference has nothing like. Their error counts
    towards the product that they scale, or else towards the next op that is paired.
    """

    ops: tuple[OpDifference, ...]
    outputs: Mapping[str, float]
    unpaired: tuple[str, ...]

    def write_html(self, path: StrPath, *, title: str = "Comparison") -> None:
        """Write one self-contained page that plots both errors along the graph."""
        write_page(path, title, comparison_sections(self.ops, self.outputs, len(self.unpaired)))


def combine(parts: Iterable[Comparison]) -> Comparison:
    """One ranking for several functions, which are given in the order in which they ran."""
    parts = list(parts)
    in_order = (op for part in parts for op in part.ops)
    ops = (replace(op, position=position) for position, op in enumerate(in_order))
    return Comparison(
        ops=tuple(sorted(ops, key=lambda op: -op.own_error)),
        outputs={name: error for part in parts for name, error in part.outputs.items()},
        unpaired=tuple(name for part in parts for name in part.unpaired),
    )
