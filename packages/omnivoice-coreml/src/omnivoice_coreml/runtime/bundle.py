"""Opens a bundle of ours, or the published one, which has no `bundle.json`."""

import math
from dataclasses import dataclass
from pathlib import Path

import mlprogram
from bundle_spec import BundleError, ComputeUnitsChoice, Draft, Session
from bundle_spec.spec import Kind, function_of
from coreml_model_kit.runtime import read_checked_json
from mlprogram.types import StrPath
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
        duration = DurationRules(config["duration"])
        if config["mask_id"] != config["audio_vocab"] - 1:
            raise BundleError(
                f"{bundle / contract.CONFIG}#/mask_id: expected the last id of audio_vocab "
                f"{config['audio_vocab']}, found {config['mask_id']}."
            )
        if not duration.weigh(config["duration"]["fallback_reference"]["text"]):
            raise BundleError(
                f"{bundle / contract.CONFIG}#/duration/fallback_reference/text: it has no words."
            )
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
            duration=duration,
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
    bundle: StrPath,
    engine: mlprogram.Engine = "auto",
    compute_units: ComputeUnitsChoice = None,
    max_loaded: int | None = None,
) -> Session:
    session = Session(
        bundle,
        engine=engine,
        compute_units=compute_units,
        max_loaded=max_loaded,
        layout=_published,
        check_hashes=True,
    )
    require_graphs(session)
    return session


def require_graphs(session: Session) -> None:
    for graph, package in contract.PACKAGES.items():
        if not session.has_graph(graph):
            raise BundleError(f"{session.path}: expected an OmniVoice bundle, with {package}.")


def require_same_sizes(session: Session, settings: Settings) -> None:
    """A size that the graphs do not have would fail late, or cut the audio short."""

    def shape(key: str, graph: str, function: str, kind: Kind, tensor: str) -> list[int]:
        found = function_of(session.manifest, graph, function)
        if found is None or tensor not in found[kind]:
            raise BundleError(f"{where}/{key}: {graph} has no function {function} with {tensor}.")
        return found[kind][tensor].get("shape", [])

    where = f"{session.file(contract.CONFIG)}#"
    for bucket in settings.buckets:
        shape("step_buckets", contract.STEP, bucket.function, "inputs", contract.INPUT_IDS)
    for frames in settings.decoder_frames:
        decoder = ("decoder_frames", contract.DECODER, contract.decoder_function(frames))
        codes = shape(*decoder, "inputs", contract.CODES)
        audio = shape(*decoder, "outputs", contract.AUDIO)
        for key, stated, actual in (
            ("codebooks", settings.codebooks, codes[1:2]),
            ("samples_per_frame", settings.samples_per_frame, [n // frames for n in audio[-1:]]),
        ):
            if actual and actual[0] != stated:
                raise BundleError(
                    f"{where}/{key}: expected {actual[0]}, as the decoder has it; found {stated}."
                )


def _published(draft: Draft) -> None:
    for graph, package in contract.PACKAGES.items():
        compiled = str(Path(package).with_suffix(".mlmodelc"))
        present = [path for path in (package, compiled) if (draft.folder / path).is_dir()]
        if present:
            draft.add_graph(graph, present[0], role=graph, compute_units=contract.COMPUTE_UNITS)
        if compiled in present[1:]:
            draft.add_compiled(graph, compiled)
