"""The generated part of a model card. The rest is the author's, and stays as it is."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from bundle_spec.errors import BundleError
from bundle_spec.hub.remote import is_address
from bundle_spec.spec import signatures
from bundle_spec.spec.devices import lacking
from bundle_spec.spec.digests import current_comparisons, current_replays
from bundle_spec.spec.manifest import CARD, Manifest
from bundle_spec.spec.variants import variant_files

BEGIN = "<!-- coreml-bundle: begin. `coreml-bundle push` writes this block from bundle.json. -->"
END = "<!-- coreml-bundle: end -->"

_FRONT_MATTER = re.compile(
    r"\s*---[ \t]*\r?\n(.*?)^---[ \t]*(?:\r?\n|\Z)", re.DOTALL | re.MULTILINE
)
# The Hub refuses a card whose licence is not on its list. These are; the rest go as "other".
_HUB_LICENSES = re.compile(
    r"apache-2\.0|mit|bsd-[23]-clause|cc0-1\.0|cc-by(-nc)?(-sa|-nd)?-4\.0|gemma|a?gpl-3\.0|mpl-2\.0"
    r"|llama(2|3(\.[123])?)"
)


def update_card(text: str, manifest: Manifest) -> str:
    """`text` with a current block, and with the licence and base model in its front matter."""
    front = _FRONT_MATTER.match(text)
    body = text[front.end() :] if front else text
    block = "\n\n".join([BEGIN, *_sections(manifest), END])
    begin, end = body.find(BEGIN), body.find(END)
    if begin == end == -1:
        body = body or f"# {escape(manifest['name'])}\n"
        body += ("\n" if body.endswith("\n") else "\n\n") + block + "\n"
    elif 0 <= begin < end and body.count(BEGIN) == body.count(END) == 1:
        body = body[:begin] + block + body[end + len(END) :]
    else:
        raise BundleError(
            f"{CARD}: expected one begin and one end mark of the generated block, in that order. "
            "Remove the marks and what was generated, and push again."
        )
    return _front_matter(front, manifest) + body


def escape(text: object) -> str:
    """Text on one line, with nothing that Markdown or HTML would act on."""
    line = "".join(each for each in " ".join(str(text).split()) if each.isprintable())
    return re.sub(r"[\\`*_\[\]<>|&#~$]|^[-+=]|(?<=\d)[.)](?= )", r"\\\g<0>", line)


def _front_matter(front: re.Match[str] | None, manifest: Manifest) -> str:
    import yaml

    try:
        written = (yaml.safe_load(front[1]) if front else None) or {}
        fields: dict[str, Any] = {**written}
    except (yaml.YAMLError, TypeError) as error:
        raise BundleError(f"{CARD}: its front matter is not a YAML map. Correct it.") from error
    ids = sorted({terms["id"].lower() for terms in manifest.get("licenses", [])} - {"other"})
    if len(ids) == 1 and _HUB_LICENSES.fullmatch(ids[0]):
        fields["license"] = ids[0]
        fields.pop("license_name", None)
    elif ids:
        fields |= {
            "license": "other",
            "license_name": re.sub(r"[^a-z0-9.]+", "-", " and ".join(ids)),
        }
    sources = manifest.get("sources", {}).values()
    if bases := sorted({each["location"] for each in sources if is_address(each["location"])}):
        fields.setdefault("base_model", bases)
        # The Hub's word for a conversion. Without it, the Hub takes two bases for a merge.
        fields.setdefault("base_model_relation", "quantized")
    fields.setdefault("library_name", "coreml")
    if front and fields == written:
        return front[0]
    return f"---\n{yaml.safe_dump(fields, allow_unicode=True, sort_keys=False)}---\n"


def _sections(manifest: Manifest) -> Iterator[str]:
    yield f"## Core ML bundle {escape(manifest['version'])}"
    if "description" in manifest:
        yield escape(manifest["description"])
    yield "\n".join(f"- {escape(line)}" for line in _facts(manifest))

    yield "### Contract"
    yield "`bundle.json` states it in full, with every file's size and SHA-256."
    graphs = manifest["graphs"]
    yield _table(
        ("Graph", "Files", "Compute units", "Precision"),
        (
            (
                name,
                ", ".join(graph["formats"].values()),
                graph["compute_units"],
                ", ".join(filter(None, (graph.get("precision"), graph.get("compression")))),
            )
            for name, graph in graphs.items()
        ),
    )
    yield _table(
        ("Graph", "Function", "Inputs", "Outputs", "States"),
        (
            (name, key, *(signatures.show_all(function[kind]) for kind in signatures.KINDS))
            for name, graph in graphs.items()
            for key, function in graph["functions"].items()
        ),
    )
    if variants := manifest.get("variants"):
        files = manifest["files"]
        sizes = {n: sum(files[p]["size"] for p in variant_files(manifest, n)) for n in variants}
        rows = ((n, f"{sizes[n]:,}", each.get("description", "")) for n, each in variants.items())
        yield _table(("Variant", "Bytes", "Description"), rows)
    yield "### Parity"
    yield from _parity(manifest)


def _facts(manifest: Manifest) -> Iterator[str]:
    for terms in manifest.get("licenses", []):
        yield f"Licence: {terms['id']} ({', '.join(terms['files'])}). {terms.get('credit', '')}"
    for part, source in manifest.get("sources", {}).items():
        revision = f" at {source['revision']}" if "revision" in source else ""
        yield f"Made from ({part}): {source['location']}{revision}"
    yield "Needs iOS {ios} or macOS {macos}".format_map(manifest["minimum_os"])


def _parity(manifest: Manifest) -> Iterator[str]:
    """Only what was measured on these very files."""
    if comparisons := current_comparisons(manifest):
        yield _table(
            ("Subject", "Reference", "Engine", "Figures", "Result"),
            (
                (
                    each["subject"],
                    each["reference"],
                    each["engine"],
                    ", ".join(f"{k} {_number(v['value'])}" for k, v in each["figures"].items()),
                    "passed" if each["passed"] else "failed",
                )
                for each in comparisons
            ),
        )
    else:
        yield "These files have not been compared with upstream."
    replays = current_replays(manifest)
    if replays:
        yield _table(
            ("Probes replayed on", "OS", "Chip", "Compute units", "Repeats", "Result"),
            (
                (
                    each["engine"],
                    each["os"],
                    each["chip"] + lacking(each),
                    ", ".join(sorted(set(each["compute_units"].values()))),
                    each["repeats"],
                    "passed" if each["passed"] else "failed",
                )
                for each in replays
            ),
        )
    if not any(each["engine"] == "coreml" for each in replays):
        yield "No run of these files on Apple hardware is recorded."


def _number(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.7g}"


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *([escape(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
