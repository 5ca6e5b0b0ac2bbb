"""Opens a bundle of ours, or the published one, which has no `bundle.json`."""

import math
from dataclasses import dataclass
from pathlib import Path

import mlprogram
from bundle_spec import BundleError, Draft, Session
from bundle_spec.session import ComputeUnitsChoice
from coreml_model_kit.runtime.documents import read_checked_json
from coreml_model_kit.sources import Location
from omnivoice_coreml import contract
from omnivoice_coreml.contract import Bucket
from omnivoice_coreml.runtime.duration import DurationRules


@dataclass(frozen=True, kw_only=True)
class Settings:
    """`omnivoice.json`. Buckets and decoder lengths come smallest first."""

    sample_rate: int
    samples_per_frame: int
    codebooks: int
    mask_id: int
    t_shift: float
    layer_penalty: float
    position_temperature: float
    quality_steps: dict[str, int]
    buckets: tuple[Bucket, ...]
    decoder_frames: tuple[int, ...]
    special_tokens: dict[str, int]
    duration: DurationRules

    @classmethod
    def read(cls, bundle: Path) -> "Settings":
        config = read_checked_json(bundle / contract.CONFIG, contract.CONFIG_SCHEMA)
        buckets = (Bucket(each["cond"], each["target"]) for each in config["step_buckets"])
        return cls(
            sample_rate=config["sample_rate"],
            samples_per_frame=config["samples_per_frame"],
            codebooks=config["codebooks"],
            mask_id=config["mask_id"],
            t_shift=config["t_shift"],
            layer_penalty=config["layer_penalty"],
            position_temperature=config["position_temperature"],
            quality_steps=config["quality_steps"],
            buckets=tuple(sorted(buckets, key=lambda bucket: bucket.length)),
            decoder_frames=tuple(sorted(config["decoder_frames"])),
            special_tokens=config["special_tokens"],
            duration=DurationRules(config["duration"]),
        )

    @property
    def frame_rate(self) -> int:
        return math.ceil(self.sample_rate / self.samples_per_frame)

    @property
    def voice_room(self) -> int:
        return min(bucket.voice_room for bucket in self.buckets)

    def bucket_for(self, prompt: int, frames: int) -> Bucket | None:
        """The smallest for `frames` after `prompt` positions, if the decoder takes them too."""
        fitting = (b for b in self.buckets if frames <= b.target and prompt + frames <= b.cond)
        return next(fitting, None) if frames <= self.decoder_frames[-1] else None


def open_bundle(
    bundle: Location,
    engine: mlprogram.Engine = "auto",
    compute_units: ComputeUnitsChoice = None,
    max_loaded: int | None = None,
) -> Session:
    session = Session(
        bundle, engine=engine, compute_units=compute_units, max_loaded=max_loaded, layout=_published
    )
    require_graphs(session)
    return session


def require_graphs(session: Session) -> None:
    for graph, package in contract.PACKAGES.items():
        if not session.has_graph(graph):
            raise BundleError(f"{session.path}: expected an OmniVoice bundle, with {package}.")


def _published(draft: Draft) -> None:
    for graph, package in contract.PACKAGES.items():
        compiled = str(Path(package).with_suffix(".mlmodelc"))
        present = [path for path in (package, compiled) if (draft.folder / path).is_dir()]
        if present:
            draft.add_graph(graph, present[0], role=graph, compute_units=contract.COMPUTE_UNITS)
        if compiled in present[1:]:
            draft.add_compiled(graph, compiled)
