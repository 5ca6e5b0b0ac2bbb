"""The generated part of a model card. The rest is the author's, and stays as it is."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from bundle_spec.errors import BundleError
from bundle_spec.hub.remote import is_address
from bundle_spec.publish import card_files, card_quality
from bundle_spec.publish.card_usage import usage
from bundle_spec.publish.markdown import code, escape as escape, file_link, link, table
from bundle_spec.spec.card_fields import FRONT_MATTER
from bundle_spec.spec.manifest import CARD, UNNAMED_LICENSE, License, Manifest, Source

BEGIN = "<!-- coreml-bundle: begin. `coreml-bundle push` writes this block from bundle.json. -->"
END = "<!-- coreml-bundle: end -->"

# The Hub refuses a card whose licence is not on its list. These are; the rest go as "other".
_HUB_LICENSES = re.compile(
    r"apache-2\.0|mit|bsd-[23]-clause|cc0-1\.0|cc-by(-nc)?(-sa|-nd)?-4\.0|gemma|a?gpl-3\.0|mpl-2\.0"
    r"|llama(2|3(\.[123])?)"
)
# For a bundle that states no facts: the dimensions that a reader looks for, by their usual names.
_DIMENSIONS = {
    "context": ("Context", "tokens"),
    "context_length": ("Context", "tokens"),
    "longest_context": ("Context", "tokens"),
    "sample_rate": ("Sample rate", "Hz"),
}


def update_card(text: str, manifest: Manifest, address: str | None = None) -> str:
    """`text` with a current block, and with what the Hub files it under in its front matter.

    `address` is where the card will stand, as `owner/name[@branch]`, for its download command.
    """
    front = FRONT_MATTER.match(text)
    body = text[front.end() :] if front else text
    block = "\n\n".join([BEGIN, *filter(None, _sections(manifest, address)), END])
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


def _front_matter(front: re.Match[str] | None, manifest: Manifest) -> str:
    import yaml

    try:
        written = (yaml.safe_load(front[1]) if front else None) or {}
        fields: dict[str, Any] = {**written}
    except (yaml.YAMLError, TypeError) as error:
        raise BundleError(f"{CARD}: its front matter is not a YAML map. Correct it.") from error
    stated = {terms["id"].lower() for terms in manifest.get("licenses", [])}
    ids = sorted(stated - {"other", UNNAMED_LICENSE.lower()})
    if len(ids) == 1 and _HUB_LICENSES.fullmatch(ids[0]):
        fields["license"] = ids[0]
        fields.pop("license_name", None)
    elif ids:
        fields |= {
            "license": "other",
            "license_name": re.sub(r"[^a-z0-9.]+", "-", " and ".join(ids)),
        }
    if bases := sorted(_bases(manifest)):
        fields.setdefault("base_model", bases)
        # The Hub's word for a conversion. Without it, the Hub takes two bases for a merge.
        fields.setdefault("base_model_relation", "quantized")
    elif bases := _tuned_from(manifest):
        fields.setdefault("base_model", bases)
    fields.setdefault("library_name", "coreml")
    card = manifest.get("card", {})
    if "task" in card:
        fields.setdefault("pipeline_tag", card["task"])
    if card.get("languages"):
        fields.setdefault("language", card["languages"])
    fields.setdefault("tags", ["coreml", "ios", "macos", *card.get("tags", [])])
    if front and fields == written:
        return front[0]
    return f"---\n{_with_fields(front[1] if front else '', written, fields)}---\n"


def _with_fields(front: str, written: dict[str, Any], fields: dict[str, Any]) -> str:
    """Where fields are only added, they go below the author's lines, whose comments then stay."""
    import yaml

    def dump(values: dict[str, Any]) -> str:
        return yaml.safe_dump(values, allow_unicode=True, sort_keys=False)

    if added := {key: value for key, value in fields.items() if key not in written}:
        with suppress(yaml.YAMLError):  # as after a map in braces
            if yaml.safe_load(longer := front + dump(added)) == fields:
                return longer
    return dump(fields)


def _sections(manifest: Manifest, address: str | None) -> Iterator[str]:
    if manifest.get("stand_in"):
        yield "> **This is a stand-in:** a toy that shows the pipeline, and not the model."
    yield escape(manifest.get("description") or _plain_description(manifest))
    yield from map(escape, manifest.get("card", {}).get("notes", []))
    yield from usage(manifest, address)
    yield "## At a glance"
    yield table(
        ("Version", escape(manifest["version"])), (row for row in _facts(manifest) if row[1])
    )
    yield from card_files.downloads(manifest)
    yield from card_quality.quality(manifest)
    yield from _origin(manifest)
    yield from card_files.models(manifest)


def _plain_description(manifest: Manifest) -> str:
    return f"{' with '.join(_bases(manifest)) or manifest['name']} in Core ML, for iPhone and Mac."


def _facts(manifest: Manifest) -> Iterator[tuple[str, str]]:
    yield "An app downloads", card_files.download_size(manifest)
    dimensions = manifest.get("dimensions", {})
    facts = manifest.get("card", {}).get("facts") or {
        label: f"{dimensions[name]['value']:,} {unit}"
        for name, (label, unit) in _DIMENSIONS.items()
        if name in dimensions
    }
    yield from ((escape(label), escape(text)) for label, text in facts.items())
    yield "Precision", card_files.precision(manifest)
    systems = "iOS {ios} or macOS {macos}, or later".format_map(manifest["minimum_os"])
    yield "Devices", f"Needs {systems}"
    units = sorted({card_quality.UNITS[g["compute_units"]] for g in manifest["graphs"].values()})
    yield (
        "Asks Core ML for",
        " for some models; ".join(units) + (" for others" if len(units) > 1 else ""),
    )
    yield "Tested on", card_quality.devices(manifest)
    yield "Licence", ", ".join(map(_license_name, manifest.get("licenses", [])))


def _license_name(terms: License) -> str:
    return "not named" if terms["id"] == UNNAMED_LICENSE else escape(terms["id"])


def _origin(manifest: Manifest) -> Iterator[str]:
    sources = manifest.get("sources", {}).items()
    lines = [f"Made from {_source(source)} ({escape(part)})." for part, source in sources]
    lines += (
        f"That was made from {_source(Source(location=each))}." for each in _tuned_from(manifest)
    )
    if (built := manifest.get("built")) and built["by"] in manifest.get("tools", {}):
        lines.append(f"Converted by {code(built['by'])} {escape(manifest['tools'][built['by']])}.")
    for terms in manifest.get("licenses", []):
        texts = ", ".join(file_link(path) for path in terms["files"] if path in manifest["files"])
        see = f", in {texts}" if texts else ""
        lines.append(f"Licence: {_license_name(terms)}{see}. {escape(terms.get('credit', ''))}")
    if lines:
        yield "## Source and licence"
        yield "\n".join(f"- {line.rstrip()}" for line in lines)


def _source(source: Source) -> str:
    name = source["location"]
    text = link(name, f"https://huggingface.co/{name}") if is_address(name) else escape(name)
    return text + (f" at {code(source['revision'])}" if "revision" in source else "")


def _bases(manifest: Manifest) -> list[str]:
    locations = (each["location"] for each in manifest.get("sources", {}).values())
    return list(dict.fromkeys(filter(is_address, locations)))


def _tuned_from(manifest: Manifest) -> list[str]:
    return list(filter(is_address, manifest.get("card", {}).get("tuned_from", [])))
