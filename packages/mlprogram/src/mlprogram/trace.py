"""What the `numpy-fp16` engine saw while it ran."""

from mlprogram.findings import Finding


class Trace:
    """Pass one to `load`. `peaks` has each op's largest magnitude, and `faults` what went wrong."""

    def __init__(self) -> None:
        self.peaks: dict[str, float] = {}
        self.faults: list[Finding] = []
