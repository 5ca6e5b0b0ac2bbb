"""The models that are served, by name. A name is only ever looked up here: it is never a path."""

import asyncio
import hashlib
import json
import logging
import re
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bundle_spec import locate
from bundle_spec.internal import is_on_hub
from bundle_spec.spec import MANIFEST, read_manifest
from coreml_model_kit.llm_names import HEAD, Rows
from coreml_model_kit.runtime import Capability, Description
from coreml_serve import jobs, runtimes
from coreml_serve.core.process import Process, temporary_process
from coreml_serve.errors import RequestError, unsupported
from mlprogram import ComputeUnits, Engine, Error, InputError

_PART = r"\w[\w.-]{0,79}"
_NAME = re.compile(rf"(?:{_PART}/){{0,2}}{_PART}(?::{_PART})?", re.ASCII)  # Ollama's rule
_DEFAULT_PARTS = re.compile(r"^(?:registry\.ollama\.ai/)?(?:library/)?|:latest$")
_HUB_NAME = re.compile(r"(?:(?:hf|huggingface)\.co/)?([^/:]+/[^/:]+)(?::(.+))?")
_RETRY_SECONDS = 5

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True, eq=False)
class Model:
    """`voices` has what its runtime takes for each name. `roles` are those of its graphs."""

    name: str
    load: jobs.Load
    description: Description
    voices: Mapping[str, str | Path]
    roles: frozenset[str]
    digest: str
    size: int
    modified: float
    compression: str
    license: str

    def require(self, capability: Capability, field: str = "model") -> None:
        if capability not in self.description.capabilities:
            cause = (
                ", since its chat template has no place for that"
                if capability in ("tools", "thinking")
                else ""
            )
            raise unsupported(field, f"{self.name} does not support {capability}{cause}.")


class Catalog:
    def __init__(
        self,
        engine: Engine,
        compute_units: Mapping[str, ComputeUnits],
        voices: Mapping[str, Path],
        rows: Rows = "auto",
    ) -> None:
        self._engine, self._units, self._voices = engine, compute_units, voices
        self._rows = rows
        self._models: dict[str, Model] = {}
        self._pulling, self._refreshing = asyncio.Lock(), asyncio.Lock()
        self._retry_at: dict[str, float] = {}

    def __iter__(self) -> Iterator[Model]:
        return iter(self._models.values())

    def __contains__(self, name: str) -> bool:
        return _key(name) in self._models

    def find(self, name: str) -> Model:
        if name not in self:
            served = ", ".join(model.name for model in self)
            message = f"{name[:200]!r} not found. This server has: {served}."
            raise RequestError(message, "model", 404, "model_not_found")
        return self._models[_key(name)]

    def able(self, capability: Capability) -> list[Model]:
        return [model for model in self if capability in model.description.capabilities]

    async def add(self, arguments: list[str]) -> None:
        """The command's bundles. Any option that fits none of them is refused."""
        named = [_named(argument) for argument in arguments]
        for number, (name, _) in enumerate(named):
            if any(_key(name) == _key(earlier) for earlier, _ in named[:number]):
                raise InputError(f"Two bundles are named {name}. Give one as NAME=BUNDLE.")
        async with temporary_process() as process:
            for name, bundle in named:
                await self._open(name, jobs.Locate(bundle, may_be_folder=True), process)
        roles = {role for model in self for role in model.roles}
        if unknown := self._units.keys() - roles - {"*"}:
            raise InputError(
                f"--compute-units: no graph has the role {min(unknown)!r}. "
                f"Roles: {', '.join(sorted(roles))}."
            )
        for name, path in self._voices.items():
            if all(model.voices.get(name) != path for model in self):
                raise InputError(f"--voice {name}: no bundle here takes a {path.suffix} file.")

    async def pull(self, name: str) -> None:
        """`[hf.co/]owner/name[:revision]`, which is then served under that name."""
        if name in self:
            return
        if not _NAME.fullmatch(name) or not (found := _HUB_NAME.fullmatch(name)):
            raise RequestError("expected owner/name or hf.co/owner/name[:revision].", "model")
        address = found[1] if found[2] in (None, "latest") else f"{found[1]}@{found[2]}"
        if self._pulling.locked():
            raise RequestError("Another pull is under way.", status=503, code="queue_full")
        try:
            async with self._pulling, temporary_process() as process:
                await self._open(name, jobs.Locate(address, may_be_folder=False), process)
        except (Error, OSError) as error:
            raise RequestError(str(error), "model", code="pull_failed") from None

    async def refresh(self) -> list[Model]:
        """List anew each bundle that has changed on disk, and return the entries that it had.

        One that cannot be read now keeps its entry: a loaded model may well go on answering.
        """
        if not self._changed():
            return []
        replaced = []
        async with self._refreshing:
            for model in self._changed():
                try:
                    async with temporary_process() as process:
                        source = jobs.Locate(str(model.load.folder), may_be_folder=True)
                        await self._open(model.name, source, process)
                except (Error, OSError) as error:
                    _log.warning("%s has changed, and cannot be read: %s", model.name, error)
                    self._retry_at[model.name] = time.monotonic() + _RETRY_SECONDS
                else:
                    _log.info("%s has changed on disk. Serving the new one.", model.name)
                    replaced.append(model)
        return replaced

    def _changed(self) -> list[Model]:
        due = (model for model in self if self._retry_at.get(model.name, 0) <= time.monotonic())
        return [model for model in due if jobs.stamp_of(model.load.folder) != model.load.stamp]

    async def _open(self, name: str, source: jobs.Locate, process: Process) -> None:
        folder: Path = (await process.run(source)).absolute()
        stamp = jobs.stamp_of(folder)  # first, so that a change during the rest shows later
        manifest: Any = read_manifest(folder) if (folder / MANIFEST).exists() else {}
        entries = [path.name for path in folder.iterdir()]
        runtime = runtimes.find(folder, manifest.get("tools", ()), entries)
        graphs = list(manifest.get("graphs", {}).values())
        roles = {graph["role"] for graph in graphs}
        roles |= {f.partition("_")[0] for graph in graphs for f in graph["functions"]} - {"main"}
        units = {role: each for role, each in self._units.items() if role in {*roles, "*"}}
        options: dict[str, object] = {"engine": self._engine, "compute_units": units}
        if self._rows != "auto" and HEAD in roles:  # only a language model has a head
            options["rows"] = self._rows
        description: Description = await process.run(jobs.Describe(runtime, folder, options))

        files = {p: p.stat() for p in sorted(folder.rglob("*")) if p.is_file()}
        identity = manifest or [(str(p.relative_to(folder)), s.st_size) for p, s in files.items()]
        given = {
            n: p for n, p in self._voices.items() if p.suffix.lower() in description.voice_files
        }
        self._models[_key(name)] = Model(
            name=name,
            load=jobs.Load(runtime, folder, options, stamp),
            description=description,
            voices={**{voice: voice for voice in description.voices}, **given},
            roles=frozenset(roles),
            digest=hashlib.sha256(json.dumps(identity).encode()).hexdigest(),
            size=sum(each.st_size for each in files.values()),
            modified=max(each.st_mtime for each in files.values()),
            compression=graphs[0].get("compression", "") if graphs else "",
            license=", ".join(each["id"] for each in manifest.get("licenses", ())),
        )


def _key(name: str) -> str:
    return _DEFAULT_PARTS.sub("", name.lower())


def _named(argument: str) -> tuple[str, str]:
    name, equals, bundle = argument.partition("=")
    if not equals or Path(argument).exists():
        bundle = argument
        name = bundle.partition("@")[0].partition("/")[2] if is_on_hub(bundle) else ""
        name = name or _folder_name(locate(bundle))
    if not bundle or not _NAME.fullmatch(name):
        raise InputError(
            f"{argument}: Ollama's clients cannot ask for the name {name!r}. Give it as "
            "NAME=BUNDLE, with a name of ASCII letters, digits, dots, dashes and underscores."
        )
    return name, bundle


def _folder_name(folder: Path) -> str:
    """A link keeps its own name."""
    return folder.resolve().name if folder.name in ("", "..") else folder.name
