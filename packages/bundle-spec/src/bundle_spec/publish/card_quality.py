"""What a card says was measured, in a reader's words. Only records of these very files count."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from decimal import ROUND_FLOOR, Decimal

from bundle_spec.publish.markdown import code, escape, folded, table
from bundle_spec.spec.devices import lacking
from bundle_spec.spec.digests import current_comparisons, current_replays
from bundle_spec.spec.manifest import Comparison, Figure, Manifest, Replay
from bundle_spec.spec.models import is_portably_compiled

UNITS = {
    "all": "Neural Engine, GPU and CPU",
    "cpuAndNeuralEngine": "Neural Engine and CPU",
    "cpuAndGPU": "GPU and CPU",
    "cpuOnly": "CPU",
}
_ENGINES = {
    "coreml": "run by Core ML",
    "numpy-fp16": "run by an interpreter that emulates float16, not by Core ML",
}
_ANY_OTHER_ENGINE = "run by an interpreter, not by Core ML"

# The figures that a reader is told of. The others are in the folded table.
_PHRASES = {
    "top1": "the same first choice {share} of the time",
    "agreement": "{share} of the values the same",
    "min_agreement": "at least {share} of the values the same",
    "same_split": "the same tokens for {share} of the sample texts",
    "mean_kl": "KL divergence {number}",
    "max_kl": "KL divergence up to {number}",
    "cosine": "cosine similarity {cosine}",
    "min_cosine": "cosine similarity {cosine} at worst",
    "snr_db": "signal-to-noise ratio {decibels}",
    "min_snr_db": "signal-to-noise ratio {decibels} at worst",
    "worst_snr_db": "signal-to-noise ratio {decibels} at worst",
    "max_error": "no value off by more than {number}",
}
_ERRORS = ("mean_kl", "max_kl", "max_error")  # for which more is worse
_COUNTS = ("positions", "frames", "calls", "cells")
_TERMS = {
    "KL divergence": "is how far the probabilities are from the original's: 0 is identical.",
    "cosine similarity": "is 1 for outputs that point the same way.",
    "signal-to-noise ratio": "is higher for a smaller error: at 40 dB, it is 1% of the signal.",
}


def quality(manifest: Manifest) -> Iterator[str]:
    yield "## Quality"
    comparisons = current_comparisons(manifest)
    if not comparisons:
        yield "These files have not been compared with the original model."
        return
    subjects = manifest.get("card", {}).get("subjects", {})
    by_engine = defaultdict[str, list[Comparison]](list)
    for each in comparisons:
        by_engine[_ENGINES.get(each["engine"], _ANY_OTHER_ENGINE)].append(each)
    said = ""
    for engine, rows in by_engine.items():
        references = "; ".join(dict.fromkeys(escape(each["reference"]) for each in rows))
        yield f"These files were {engine}, and compared with: {references}."
        groups: dict[str, list[Comparison]] = {name: [] for name in subjects.values()}
        for each in rows:
            name = subjects.get(each["subject"], subjects.get("*", each["subject"]))
            groups.setdefault(name, []).append(each)
        lines = [
            (escape(name), _in_words(group), _result(*group))
            for name, group in groups.items()
            if group
        ]
        said += " ".join(words for _, words, _ in lines).lower()
        yield table(("What was compared", "Beside the original", "Check"), lines)

    notes = [f"{_sentence(term)} {_TERMS[term]}" for term in _TERMS if term.lower() in said]
    notes.append("This shows what the conversion changed, not how good the model is at its task.")
    if any(len(graph["formats"]) > 1 for graph in manifest["graphs"].values()):
        notes.append("The record covers the packages, not their compiled forms.")
    yield " ".join(notes)
    yield folded("Every figure, with its bound", _every_figure(comparisons))


def devices(manifest: Manifest) -> str:
    """The Apple machines that have run these files, or that none has."""
    runs = [each for each in current_replays(manifest) if each["engine"] == "coreml"]
    if runs:
        return "<br>".join(map(_run, runs))
    if any(each["engine"] == "coreml" for each in current_comparisons(manifest)):
        return "Core ML, on a Mac whose model is not recorded"
    text = "No run of these files on Apple hardware is recorded."
    if any(map(is_portably_compiled, manifest["graphs"].values())):
        text += " The compiled models were written without Xcode."
    return text


def _run(run: Replay) -> str:
    units = "; ".join(sorted({UNITS[each] for each in run["compute_units"].values()}))
    machine = escape(f"{run['chip']}{lacking(run)}, {run['os']}")
    return f"{machine}, asked for {units}: the test inputs {_result(run)}"


def _result(*records: Comparison | Replay) -> str:
    return "passed" if all(each["passed"] for each in records) else "**failed**"


def _in_words(comparisons: Sequence[Comparison]) -> str:
    """Of several comparisons, the worst value of each figure."""
    figures = [item for each in comparisons for item in each["figures"].items()]
    values = defaultdict(list)
    for name, figure in figures:
        if figure["value"] is None:
            return "A result was NaN or infinite"
        values[name].append(figure["value"])
    phrases = [
        _phrase(template, (max if name in _ERRORS else min)(values[name]))
        for name, template in _PHRASES.items()
        if name in values
    ]
    if not phrases:
        return _without_known_figures(figures)
    extent = [f"{sum(values[name]):,.0f} {name}" for name in _COUNTS if name in values][:1]
    if len(comparisons) > 1:
        extent = [f"the worst of {len(comparisons)} checks", *(f"{n} in all" for n in extent)]
    return _sentence("; ".join(phrases)) + (f" ({', '.join(extent)})" if extent else "")


def _without_known_figures(figures: Sequence[tuple[str, Figure]]) -> str:
    """A figure that must be at least 1 is a share of cases that all have to agree."""
    if figures and all(each.get("minimum") == each["value"] == 1 for _, each in figures):
        return "The same in every case that was tried"
    named = (f"{name.replace('_', ' ')} {_number(each['value'])}" for name, each in figures)
    return escape(_sentence("; ".join(named)))


def _phrase(template: str, value: float) -> str:
    return template.format(
        share=f"{_rounded_down(Decimal(str(value)) * 100, 1)}%",
        cosine=_rounded_down(Decimal(str(value)), 5),
        decibels=f"{_rounded_down(Decimal(str(value)), 0)} dB",
        number=f"{Decimal(f'{value:.2g}'):f}",
    )


def _rounded_down(value: Decimal, places: int) -> str:
    """Down, so that 99.97% is never shown as 100%."""
    return f"{value.scaleb(places).to_integral_value(ROUND_FLOOR).scaleb(-places).normalize():f}"


def _sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


def _every_figure(comparisons: Sequence[Comparison]) -> str:
    rows = (
        (
            escape(each["subject"]),
            escape(each["engine"]),
            "<br>".join(_figure(name, figure) for name, figure in each["figures"].items()),
        )
        for each in comparisons
    )
    return table(("Subject", "Engine", "Figures"), rows)


def _figure(name: str, figure: Figure) -> str:
    bounds = {"at least": figure.get("minimum"), "at most": figure.get("maximum")}
    shown = (f" ({word} {_number(bound)})" for word, bound in bounds.items() if bound is not None)
    return f"{code(name)} {_number(figure['value'])}{''.join(shown)}"


def _number(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.8g}"
