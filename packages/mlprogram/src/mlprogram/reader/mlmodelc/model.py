"""The folder: `coremldata.bin` gives the signatures, and `model.mil` the program."""

import json
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from mlprogram.errors import PackageError, damaged, not_a_program
from mlprogram.reader.files import is_absent, refuse_broken_link
from mlprogram.reader.mlmodelc import layout
from mlprogram.reader.mlmodelc.attributes import build_info, signature_of, text_of
from mlprogram.reader.mlmodelc.parser import ProgramText
from mlprogram.reader.mlpackage import proto
from mlprogram.reader.signature import Description, read_description

_MALFORMED = (AttributeError, LookupError, OverflowError, RecursionError, TypeError, ValueError)
_TELLTALES = {"model0": "pipeline", "model.espresso.net": "neuralNetwork"}


class CompiledModel:
    """`spec` is a `Model` message with no program.

    Core ML needs `coremldata.bin`, but a clone without Git LFS often lacks it. The signatures then
    come from the program, and `is_described` is false.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        described = path / layout.DESCRIPTION
        refuse_broken_link(described)
        if not path.is_dir():
            raise PackageError(f"{path}: expected a .mlmodelc, but there is no such folder.")
        self.is_described = not is_absent(described)
        if self.is_described:
            self.spec = layout.read_description(described)
            self.description = read_description(self.spec)
        else:
            self.spec = proto.module("Model").Model()
            self.description = self._describe_from_program()

    @cached_property
    def text(self) -> ProgramText:
        return ProgramText.read(self.path / layout.PROGRAM)

    @property
    def compiler(self) -> str | None:
        """Such as "coremlc 3500.32.1", if the program says."""
        tools = build_info(self.text.attributes)
        names = (layout.OUR_COMPILER, layout.APPLE_COMPILER)
        return next((f"{n} {tools[key]}" for n in names if (key := f"{n}-version") in tools), None)

    @property
    def is_classifier(self) -> bool:
        """Its program ends at the probabilities. The labels lie in a layout that is not known."""
        return bool(self.spec.description.predictedFeatureName)

    def function(self, name: str) -> Any:
        """A `Function` message, less the arguments that only Apple's compiler writes."""
        message = self.text.function(name)
        if "resample(" in self.text.source(name):
            for op in proto.walk(message.block_specializations[message.opset]):
                for key, usual in layout.RESAMPLE_EXTRAS.items() if op.type == "resample" else ():
                    given = op.inputs[key].arguments if key in op.inputs else ()
                    if [text_of(each.value) for each in given] == [usual]:
                        del op.inputs[key]
        return message

    def check_files(self) -> None:
        """Refuse damage to the files that running a function does not read."""
        if not self.is_described:
            layout.read_description(self.path / layout.DESCRIPTION)  # says what is in its place
        if spare := [
            name for name in self.text.functions if name not in self.description.functions
        ]:
            raise damaged(self.path, f"{layout.DESCRIPTION} lacks the function {spare[0]!r}")
        for name in (layout.ANALYTICS, layout.METADATA):
            refuse_broken_link(self.path / name)
        if (analytics := self.path / layout.ANALYTICS).exists():
            layout.check_analytics(analytics)
        if (metadata := self.path / layout.METADATA).exists():
            try:
                (summary,) = json.loads(layout.read_small(metadata))
                other = next(_disagreements(summary, self.description), None)
            except _MALFORMED as error:
                raise damaged(metadata, f"it cannot be read ({error})") from error
            if other:
                raise damaged(metadata, f"it gives other {other} than {layout.DESCRIPTION}")

    def _describe_from_program(self) -> Description:
        for name, kind in _TELLTALES.items():
            if (self.path / name).exists():
                raise not_a_program(self.path, kind)
        functions, version = {}, 9 if self.text.version != "1.0" else 0
        for name in self.text.functions:
            message = self.text.function(name)
            version = max(version, int(message.opset.removeprefix("CoreML")) + 1)
            try:
                functions[name] = signature_of(message)
            except _MALFORMED as error:
                problem = f"function {name!r} has a result or an attribute that fits nothing"
                raise damaged(self.path / layout.PROGRAM, f"{problem} ({error})") from error
        return Description(
            specification_version=version,
            default_function="main" if "main" in functions else next(iter(functions)),
            functions=functions,
        )


def _disagreements(summary: Any, description: Description) -> Iterator[str]:
    """Xcode shows `metadata.json`, and scripts read it. Shapes are JSON inside strings."""
    entries = {each["name"]: each for each in summary.get("functions", [])} or {"main": summary}
    if entries.keys() != description.functions.keys():
        yield "functions"
    for function, signature in description.functions.items():
        for kind in ("input", "output", "state"):
            features = getattr(signature, f"{kind}s")
            listed = {each["name"]: each for each in entries[function].get(f"{kind}Schema", [])}
            if listed.keys() != features.keys():
                yield f"{kind}s"
            for name, entry in listed.items():
                shape, feature = tuple(json.loads(entry.get("shape", "[]"))), features[name]
                dtype = entry.get("dataType", feature.dtype).lower().replace("double", "float64")
                if dtype != feature.dtype or (shape and feature.shape not in (None, shape)):
                    yield f"dtypes or shapes for {name!r}"
