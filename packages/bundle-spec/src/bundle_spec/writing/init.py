"""A manifest for files that somebody else made, or changed by hand."""

import logging
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path

import mlprogram
from bundle_spec.errors import BundleError
from bundle_spec.paths import user_path
from bundle_spec.spec.card_fields import HUB_MODEL, LANGUAGE
from bundle_spec.spec.digests import changed_config, config_hashes, is_verified
from bundle_spec.spec.files import is_listable, is_saved_page, list_files, measure_files
from bundle_spec.spec.manifest import (
    CARD,
    LICENSE_NAMES,
    MANIFEST,
    License,
    Manifest,
    Source,
    data_files,
    is_set_aside,
    model_folder,
    model_folders,
    new_manifest,
    verified_config,
)
from bundle_spec.spec.privacy import Privacy, why_private_by_name
from bundle_spec.spec.variants import identify
from bundle_spec.writing.app_variant import offering_app
from bundle_spec.writing.keeping import join_variants
from bundle_spec.writing.ownership import read_receipt
from bundle_spec.writing.precision import declare_precisions
from bundle_spec.writing.survey import survey
from bundle_spec.writing.transaction import edit
from mlprogram.internal import EMPTY_WEIGHT_FILE
from mlprogram.types import StrPath

_log = logging.getLogger(__name__)

_WEIGHTS = "Data/com.apple.CoreML/weights"
_TASK = r"[a-z0-9]+(-[a-z0-9]+)*"


def init(
    folder: StrPath,
    *,
    name: str | None = None,
    version: str | None = None,
    license: str | None = None,
    add: Collection[StrPath] = (),
    description: str | None = None,
    base_model: str | None = None,
    task: str | None = None,
    languages: Sequence[str] = (),
) -> Manifest:
    """Write a folder's `bundle.json`, or measure its files again. No other file is changed.

    What is declared is kept, unless it describes a file that is gone. A new or changed file is
    marked as a person's, so that no tool takes it for its own. A file that looks private is left
    out, unless `add` names it.

    The last four arguments are for the model card. `base_model` is `owner/name[@revision]` on the
    Hub, and `task` is one of the Hub's, such as "image-classification".
    """
    root = user_path(folder).resolve()
    with edit(folder, manifest=new_manifest(root.name, "0.1.0")) as draft:
        manifest, is_new = draft.manifest, not (root / MANIFEST).exists()
        if description or base_model or task or languages:
            _describe_model(manifest, description, base_model, task, languages)
        config, was_verified = config_hashes(manifest), is_verified(manifest)
        chosen = {path for each in add for path in _named_files(root, each)}
        describe_files(root, manifest, _files_to_publish(root, manifest, chosen))
        for path in chosen:
            manifest["files"][path]["chosen"] = True
        manifest["name"] = name or manifest["name"]
        manifest["version"] = version or manifest["version"]
        names = {path: path.rpartition("/")[2].lower() for path in manifest["files"]}
        texts = [path for path in names if names[path].startswith(LICENSE_NAMES)]
        if license and len(manifest.get("licenses", [])) > 1:
            raise BundleError(f"{folder}: it has several licences. Edit {MANIFEST} instead.")
        if license and manifest.get("licenses"):
            manifest["licenses"][0]["id"] = license
        elif license or (is_new and texts):
            manifest["licenses"] = [License(id=license or "other", files=texts or ["LICENSE"])]
        if was_verified and changed_config(manifest, since=config):
            # Spec 1.0 did not record the config. Record the old hashes, so that the change shows.
            listed = {p: h for p, h in config.items() if p in names or not (root / p).exists()}
            manifest["verification"].setdefault("config", {MANIFEST: config[MANIFEST], **listed})
    if was_verified and not is_verified(manifest):
        advice = "Run its `verify` again; `coreml-bundle validate` says what changed."
        _log.warning("%s is no longer verified. %s", folder, advice)
    return manifest


def _describe_model(
    manifest: Manifest,
    description: str | None,
    base_model: str | None,
    task: str | None,
    languages: Sequence[str],
) -> None:
    if "tools" in manifest:
        raise BundleError(
            f"{manifest['name']}: a rebuild would undo your description, base model, task and "
            f"languages. Put a {CARD} in its folder instead, which is kept. Its front matter takes "
            "`base_model`, `pipeline_tag` and `language`."
        )
    if description:
        manifest["description"] = description
    if base_model:
        given = base_model.removeprefix("https://huggingface.co/")
        expected = "owner/name or owner/name@revision"
        _require("--base-model", given, rf"{HUB_MODEL}(@\S+)?", expected)
        location, _, revision = given.partition("@")
        source = Source(location=location)
        if revision:
            source["revision"] = revision
        manifest.setdefault("sources", {})["checkpoint"] = source
    if task:
        _require("--task", task, _TASK, "a task of the Hub's, such as image-classification")
        manifest.setdefault("card", {})["task"] = task
    for language in languages:
        _require("--language", language, LANGUAGE, "an ISO 639 code such as en, or multilingual")
    if languages:
        manifest.setdefault("card", {})["languages"] = list(dict.fromkeys(languages))


def _require(option: str, value: str, pattern: str, expected: str) -> None:
    if not re.fullmatch(pattern, value, re.ASCII):
        raise mlprogram.InputError(f"{option}: expected {expected}; found {value!r}.")


def _named_files(root: Path, name: StrPath) -> list[str]:
    """A file, or a folder's files apart from those whose own names look private."""
    # Not `resolve`, which would take a link for the file that it leads to.
    places = (Path(os.path.normpath(base / user_path(name))) for base in (root, Path.cwd()))
    path = next((each for each in places if each.is_relative_to(root) and each.exists()), None)
    if path is None:
        raise mlprogram.InputError(f"--add: expected a file or folder in {root}, found no {name}.")
    relative = path.relative_to(root)
    if path.is_dir():
        inner = (each for each in list_files(path) if not why_private_by_name(each))
        return [(relative / each).as_posix() for each in inner]
    if path.is_file() and not is_listable(relative.as_posix()):
        raise mlprogram.InputError(f"--add: {name} may never be listed in {MANIFEST}.")
    return [relative.as_posix()]


def _files_to_publish(root: Path, manifest: Manifest, chosen: Collection[str]) -> list[str]:
    """The listed files that are on disk and the new ones, without those that look private."""
    privacy = Privacy(root)
    private = privacy.listed_but_private(manifest)
    unlist(manifest, {path: reason for path, reason in private.items() if path not in chosen})
    present, left_out = [], {}
    for path in list_files(root, [*manifest["files"], *chosen]):
        is_wanted = path in manifest["files"] or path in chosen
        if not is_wanted and (reason := privacy.why_private(path)):
            left_out[model_folder(path) or path] = reason
        else:
            present.append(path)
    for path in left_out.keys() - private.keys() - model_folders(present):
        if not is_set_aside(path):
            _log.info("Left out %s: %s. To publish it, give --add.", path, left_out[path])
    if not any(map(model_folder, present)) and not (root / MANIFEST).exists():
        raise BundleError(f"{root}: expected a .mlpackage or .mlmodelc in it, found none.")
    return present


def unlist(manifest: Manifest, reasons: Mapping[str, str]) -> None:
    """Take files out of a bundle, and leave them on disk."""
    for relative, reason in reasons.items():
        _log.warning("%s is no longer listed, and will not be sent: %s.", relative, reason)
        verified_config(manifest).pop(relative, None)
        for terms in manifest.get("licenses", []):
            terms["files"] = [path for path in terms["files"] if path != relative]
        _forget(manifest, relative)


def describe_files(root: Path, manifest: Manifest, present: Sequence[str]) -> None:
    """Make the manifest list the `present` files, and declare the models and data among them."""
    hashes = {path: entry["sha256"] for path, entry in manifest["files"].items()}
    with nullcontext() if read_receipt(root).get("variant") else offering_app(manifest):
        _list_and_survey(root, manifest, present)
    # A build states its own precisions, and its `verify` reads them.
    if "tools" not in manifest and "built" not in manifest:
        files = manifest["files"].items()
        changed = model_folders(p for p, entry in files if entry["sha256"] != hashes.get(p))
        declare_precisions(root, manifest, changed)


def _list_and_survey(root: Path, manifest: Manifest, present: Sequence[str]) -> None:
    listed, was_verified = {**manifest["files"]}, is_verified(manifest)
    hashes = {path: entry["sha256"] for path, entry in listed.items()}
    present = [*present, *_fill_empty_weights(root, present)]
    remeasure(root, manifest, present)
    for path in (each for each in present if is_saved_page(root, each)):
        raise BundleError(
            f"{root / path}: it is a web page, which a download saved in the file's place. "
            "Download it again."
        )
    built = model_folders(listed)
    for path in present:
        entry = manifest["files"][path]
        if path not in listed and model_folder(path) not in built:
            entry["added"] = True
        if entry["sha256"] != hashes.get(path):
            entry["by_hand"] = True
    added = [path for path in present if path not in listed]
    join_variants(manifest, present, added)
    # Declaring a file that a build left undeclared would undo its verification.
    skipped = {path for path in listed if was_verified and not model_folder(path)}
    skipped -= data_files(manifest)
    surveyed = [path for path in present if path not in skipped]
    for _, error in survey(manifest, surveyed, lambda relative: root / relative):
        raise error
    for path in added:
        _log.info("Added %s", path)


def _fill_empty_weights(root: Path, present: Iterable[str]) -> list[str]:
    """Give each package that has no weights a weight file with none in it.

    coremltools leaves it an empty folder, which Core ML requires and an upload would lose.
    """
    written = []
    for package in sorted(model_folders(present)):
        folder = root / package / _WEIGHTS
        if folder.is_dir() and not list_files(folder):
            (folder / "weight.bin").write_bytes(EMPTY_WEIGHT_FILE)
            written.append(f"{package}/{_WEIGHTS}/weight.bin")
    return written


def remeasure(root: Path, manifest: Manifest, present: Sequence[str]) -> None:
    """List the `present` files as they are now, and forget those that are gone."""
    files = manifest["files"]
    _, expected = identify(manifest, set(present))  # a copy of one variant keeps the others' files
    for relative in sorted(expected.difference(present)):
        _log.warning("%s is listed, but gone.", root / relative)
        _forget(manifest, relative)
    changed = set()
    for relative, measured in measure_files(root, present).items():
        if relative not in files or files[relative]["sha256"] != measured["sha256"]:
            changed.add(model_folder(relative))
        files.setdefault(relative, measured).update(measured)
    for graph in manifest["graphs"].values():
        if graph["formats"].get("mlmodelc") in changed:  # its source is no longer known
            graph.pop("compiled_from", None)


def _forget(manifest: Manifest, relative: str) -> None:
    if manifest["files"].pop(relative).get("added"):
        for variant in manifest.get("variants", {}).values():
            variant["paths"] = [path for path in variant["paths"] if path != relative]
    manifest.get("sidecars", {}).pop(relative, None)
    manifest.get("tokenizers", {}).pop(relative, None)
    if relative in manifest.get("probes", []):
        manifest["probes"].remove(relative)
