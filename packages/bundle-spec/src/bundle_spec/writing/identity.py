"""A rebuild must be of the same model, and keeps the name and licences that a person set."""

import copy
import logging
from pathlib import Path

from bundle_spec.errors import BundleError, FileError
from bundle_spec.spec.manifest import (
    MANIFEST,
    License,
    Manifest,
    Source,
    license_files,
    read_manifest,
)

_log = logging.getLogger(__name__)


def existing_bundle(root: Path) -> Manifest | None:
    """The bundle at `root`, or None if nothing is there. Anything else is refused."""
    if not root.exists() or (root.is_dir() and {p.name for p in root.iterdir()} <= {".DS_Store"}):
        return None
    reason = ""
    if (root / MANIFEST).is_file():
        try:
            return read_manifest(root)
        except (BundleError, FileError) as error:
            reason = f" ({error})"
    raise BundleError(
        f"{root}: it exists and is not a bundle{reason}. Choose a new or empty folder."
    )


def require_same_bundle(root: Path, old: Manifest | None, new: Manifest | None) -> None:
    """Refuse to write `new` over `old`, unless it is another version of the same model."""
    if old is not None and (new is None or not _is_same_bundle(old, new)):
        made_from = " and ".join(each["location"] for each in old.get("sources", {}).values())
        name = f"{old['name']} {old['version']}"
        raise another_bundle(root, f"{name}, made from {made_from}" if made_from else name)


def another_bundle(root: Path, name: str) -> BundleError:
    return BundleError(f"{root}: it holds another bundle, {name}. Choose a new or empty folder.")


def _is_same_bundle(old: Manifest, new: Manifest) -> bool:
    if "tools" in new and "tools" not in old:  # `init` described it, and named it after its folder
        return False
    if _names(new).isdisjoint({*_names(old), *old.get("tools", {})}):
        return False
    if old.get("stand_in") or new.get("stand_in"):  # only a stand-in may be overwritten
        return old.get("stand_in", False)
    if "built" in old and "built" in new and old["built"]["name"] != new["built"]["name"]:
        return False
    sources = new.get("sources")
    return sources is None or all(
        role in sources and _is_same_source(source, sources[role])
        for role, source in old.get("sources", {}).items()
    )


def _names(manifest: Manifest) -> set[str]:
    built = manifest.get("built")
    return {manifest["name"], built["by"], built["name"]} if built else {manifest["name"]}


def _is_same_source(old: Source, new: Source) -> bool:
    is_moved = "sha256" in old and old["sha256"] == new.get("sha256")
    return is_moved or old["location"].casefold() == new["location"].casefold()


def keep_name(old: Manifest, new: Manifest) -> None:
    """Keep a name that a person set. Before spec 1.2, a build gave a bundle its tool's name."""
    as_built = [old["built"]["name"]] if "built" in old else old.get("tools", [old["name"]])
    if old["name"] not in as_built:
        new["name"] = old["name"]


def keep_licenses(old: Manifest, new: Manifest) -> bool:
    """Give `new` the licences that a person set, and say whether there were any."""
    stated = old.get("licenses", [])
    if "built" in old:
        as_built = old["built"]["licenses"]
    elif old.get("stand_in") and not new.get("stand_in"):
        return False  # a stand-in's licence is not the real model's
    else:
        as_built = license_ids(new.get("licenses", []))
    if not stated or license_ids(stated) == as_built:
        return False
    missing = license_files(new) - license_files(old)
    new["licenses"] = kept = copy.deepcopy(stated)
    kept[0]["files"] += sorted(missing)
    _log.info("Keeping the licence that you set: %s.", ", ".join(license_ids(kept)))
    return True


def license_ids(licenses: list[License]) -> list[str]:
    return [terms["id"] for terms in licenses]
