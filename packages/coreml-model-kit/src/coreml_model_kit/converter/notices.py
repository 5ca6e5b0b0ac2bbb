"""The licence files that a bundle carries."""

import re
from importlib import metadata
from pathlib import Path

from bundle_spec import Draft
from bundle_spec.spec import License
from bundle_spec.text_files import read_text
from coreml_model_kit.checkpoint.upstream import LICENSE_FILES
from coreml_model_kit.errors import InstallError

NOTICE = "NOTICE"


def write_notice(draft: Draft, credit: str, changes: str) -> None:
    """Licences ask for the credit, the source and what was changed. `changes` ends a sentence."""
    sources = ", ".join(source["location"] for source in draft.manifest["sources"].values())
    text = f"{credit}\n\nConverted from: {sources}\nChanges: converted to Core ML, {changes}.\n"
    draft.write_text(NOTICE, text)


def stated_license(folder: Path) -> str:
    """The licence that a checkpoint's model card states, by the Hub's name for it."""
    card = read_text(folder / "README.md") if (folder / "README.md").is_file() else ""
    stated = dict(re.findall(r"^(license(?:_name)?): *['\"]?([\w.-]+)", card, re.M)[::-1])
    return stated.get("license_name") or stated.get("license", "NOASSERTION")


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
    source, name = draft.manifest["sources"]["checkpoint"]["location"], stated_license(folder)
    credit = f"{source}, under the licence that its model card states: {name}."
    paths = (path for glob in LICENSE_FILES for path in sorted(folder.glob(glob)) if path.is_file())
    files = {path.name: read_text(path) for path in paths if path.name != "README.md"}
    files |= {"LICENSE": text} if text else {}
    theirs = "".join(f"\n\n{files.pop(each).strip()}" for each in list(files) if NOTICE in each)
    if name == "apache-2.0" and not files:
        write_apache_license(draft, credit, changes)
    else:
        for relative, content in files.items():
            draft.write_text(relative, content)
        terms = License(id=name, files=[*(files or ["LICENSE"]), NOTICE], credit=credit)
        draft.manifest["licenses"] = [terms]
    write_notice(draft, credit + theirs, changes)
