"""The licence files that a bundle carries."""

from importlib import metadata

from bundle_spec import Draft
from bundle_spec.spec import License
from coreml_model_kit.errors import InstallError

NOTICE = "NOTICE"


def write_notice(draft: Draft, credit: str, changes: str) -> None:
    """Licences ask for the credit, the source and what was changed. `changes` ends a sentence."""
    sources = ", ".join(source["location"] for source in draft.manifest["sources"].values())
    text = f"{credit}\n\nConverted from: {sources}\nChanges: converted to Core ML, {changes}.\n"
    draft.write_text(NOTICE, text)


def write_apache_license(draft: Draft, credit: str, changes: str) -> None:
    """The notice, and the licence's text. Checkpoints often lack it, so this package's is used."""
    text = metadata.distribution("coreml-model-kit").read_text("licenses/LICENSE")
    if text is None:
        raise InstallError("coreml-model-kit is installed without its LICENSE. Install it again.")
    draft.write_text("LICENSE", text)
    write_notice(draft, credit, changes)
    files = ["LICENSE", NOTICE]
    draft.manifest["licenses"] = [License(id="Apache-2.0", files=files, credit=credit)]
