"""The licence files that a bundle carries."""

import re
from collections.abc import Collection, Mapping
from importlib import metadata
from pathlib import Path

from bundle_spec import Draft
from bundle_spec.spec import UNNAMED_LICENSE, License
from bundle_spec.text_files import read_text
from coreml_model_kit.checkpoint.upstream import LICENSE_FILES
from coreml_model_kit.errors import InstallError

NOTICE = "NOTICE"

_META = "Community License, Copyright © Meta Platforms, Inc. All Rights Reserved."
# By the Hub's name for a licence, the words that it requires of whoever passes the model on.
_REQUIRED = {
    "gemma": "Gemma is provided under and subject to the Gemma Terms of Use found at "
    "ai.google.dev/gemma/terms",
    "llama2": f"Llama 2 is licensed under the LLAMA 2 {_META.replace('©', '(c)')}",
    "llama3": f"Built with Meta Llama 3. Meta Llama 3 is licensed under the Meta Llama 3 {_META}",
    **{
        f"llama{each}": f"Built with Llama. Llama {each} is licensed under the Llama {each} {_META}"
        for each in ("3.1", "3.2", "3.3")
    },
}
_STATED = re.compile(r"^(license(?:_name)?): *(?:\r?\n *- *|\[)?['\"]?([\w.-]+)", re.M)
# How a licence's text begins, and the Hub's name for it.
_TITLES = {
    r"(?:meta )?llama ([\d.]+) community license": r"llama\1",
    r"gemma terms of use": "gemma",
}
# These count only alone, since beside other terms they are often for the code, not the weights.
_PERMISSIVE_TITLES = {
    r"apache license\W+version 2\.0": "apache-2.0",
    r"(?:the )?mit license": "mit",
}


def write_notice(draft: Draft, credit: str, changes: str) -> None:
    """Licences ask for the credit, the source and what was changed. `changes` ends a sentence."""
    sources = ", ".join(source["location"] for source in draft.manifest["sources"].values())
    text = f"{credit}\n\nConverted from: {sources}\nChanges: converted to Core ML, {changes}.\n"
    draft.write_text(NOTICE, text)


def _stated_license(folder: Path) -> str:
    """The licence that a checkpoint's model card states, by the Hub's name for it."""
    card = read_text(folder / "README.md") if (folder / "README.md").is_file() else ""
    stated = dict(_STATED.findall(card)[::-1])
    return stated.get("license_name") or stated.get("license", UNNAMED_LICENSE)


def write_apache_license(draft: Draft, credit: str, changes: str) -> None:
    """The notice, and the licence's text. Checkpoints often lack it, so this package's is used."""
    text = metadata.distribution("coreml-model-kit").read_text("licenses/LICENSE")
    if text is None:
        raise InstallError("coreml-model-kit is installed without its LICENSE. Install it again.")
    draft.write_text("LICENSE", text)
    write_notice(draft, credit, changes)
    files = ["LICENSE", NOTICE]
    draft.manifest["licenses"] = [License(id="Apache-2.0", files=files, credit=credit)]


def carry_license(draft: Draft, folder: Path, changes: str, text: str | None = None) -> None:
    """For any checkpoint: its own licence files, with `text` as the LICENSE if that is given."""
    source, name = draft.manifest["sources"]["checkpoint"]["location"], _stated_license(folder)
    paths = (path for glob in LICENSE_FILES for path in sorted(folder.glob(glob)) if path.is_file())
    files = {path.name: read_text(path) for path in paths if path.name != "README.md"}
    files |= {"LICENSE": text} if text else {}
    credit = f"{source}, under the licence that its model card states: {name}."
    texts = [content for each, content in files.items() if NOTICE not in each]
    titles = _TITLES | (_PERMISSIVE_TITLES if name == UNNAMED_LICENSE and len(texts) == 1 else {})
    if name in (UNNAMED_LICENSE, "other") and (titled := _named_in_title(texts, titles)):
        name, credit = titled, f"{source}, under the licence that came with it: {titled}."
    elif name == UNNAMED_LICENSE:  # this must stay true once a person has named one
        credit = f"The weights are those of {source}."
    if required := _REQUIRED.get(name.lower()):  # in the credit, so that the card shows it too
        credit += f" {required}"
    theirs = "".join(f"\n\n{files.pop(each).strip()}" for each in list(files) if NOTICE in each)
    if name == "apache-2.0" and not files:
        write_apache_license(draft, credit, changes)
    else:
        for relative, content in files.items():
            draft.write_text(relative, content)
        terms = License(id=name, files=[*(files or ["LICENSE"]), NOTICE], credit=credit)
        draft.manifest["licenses"] = [terms]
    write_notice(draft, credit + theirs, changes)


def _named_in_title(texts: Collection[str], titles: Mapping[str, str]) -> str | None:
    """A fine-tune's folder often has a licence's text, but no card that names it."""
    for title, name in titles.items():
        for found in filter(None, map(re.compile(rf"\W*{title}", re.I).match, texts)):
            return found.expand(name)
    return None
