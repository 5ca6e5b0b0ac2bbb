"""What the bundle says about itself: the app's config, and its graphs and their sizes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from bundle_spec import Draft
from bundle_spec.spec import Bucket as DeclaredBucket, Dimension, Place, Waiver
from omnivoice_coreml import contract
from omnivoice_coreml.contract import CONFIG, DECODER, STEP, Bucket
from omnivoice_coreml.converter import licenses
from omnivoice_coreml.converter.checkpoint import CodecConfig, Config
from omnivoice_coreml.converter.duration_rules import duration_rules

_DESCRIPTION = (
    "OmniVoice, a masked-diffusion speech model for over 600 languages, converted to Core ML for "
    "the Neural Engine. For non-commercial use only (CC BY-NC). Load both models with "
    "cpuAndNeuralEngine: without the GPU, an app can go on speaking in the background."
)

_WAIVERS = {
    STEP: Waiver(
        rule="ane-package-size",
        reason="Apps expect one step model. A quarter of it is the text table, for the CPU.",
    ),
    DECODER: Waiver(
        rule="ane-axis-limit",
        tensors=[contract.AUDIO],
        reason="Apps expect one row of audio. Only the last reshape and cast are that long.",
    ),
}


@dataclass(frozen=True, kw_only=True)
class Contents:
    """What is built. Each bucket's target is also a length of the decoder."""

    model: Config
    codec: CodecConfig
    buckets: Sequence[Bucket]
    special_tokens: Mapping[str, int]
    voices: Sequence[str]


def write_config(draft: Draft, contents: Contents) -> None:
    draft.manifest["description"] = _DESCRIPTION
    draft.manifest["indexes"] = [contract.VOICE_INDEX]
    source = draft.manifest["sources"]["checkpoint"]
    model = source["location"]
    if "revision" in source:
        model = f"https://huggingface.co/{model}/tree/{source['revision']}"
    document = {
        "model": model,
        "license": licenses.SUMMARY,
        "sample_rate": contents.codec.sample_rate,
        "samples_per_frame": contents.codec.samples_per_frame,
        "codebooks": contents.model.num_audio_codebook,
        "audio_vocab": contents.model.audio_vocab_size,
        "mask_id": contents.model.mask_id,
        "guidance_scale": contract.GUIDANCE_SCALE,
        "t_shift": 0.1,
        "layer_penalty": 5.0,
        "position_temperature": 5.0,
        "quality_steps": contract.QUALITY_STEPS,
        "step_buckets": [
            {"function": bucket.function, "cond": bucket.cond, "target": bucket.target}
            for bucket in contents.buckets
        ],
        "decoder_frames": [bucket.target for bucket in contents.buckets],
        "special_tokens": contents.special_tokens,
        "duration": duration_rules(),
        "voices": contents.voices,
    }
    draft.write_json(CONFIG, document, schema=contract.CONFIG_SCHEMA)


def declare_graphs(draft: Draft, contents: Contents, step_compression: str) -> None:
    for graph, package in contract.PACKAGES.items():
        compression = step_compression if graph == STEP else "none"
        draft.add_graph(
            graph,
            package,
            role=graph,
            compute_units=contract.COMPUTE_UNITS,
            precision="float16",
            compression=compression,
            waivers=[_WAIVERS[graph]] if compression == "none" else [],
        )
    draft.manifest["buckets"] = [
        each
        for index, bucket in enumerate(contents.buckets)
        for each in (_step_bucket(index, bucket), _decoder_bucket(index, bucket.target, contents))
    ]
    draft.add_dimension(
        "codebooks",
        contents.model.num_audio_codebook,
        Place(file=CONFIG, pointer="/codebooks"),
        *_axes(STEP, 1, contract.INPUT_IDS, contract.TOKENS, contract.SCORES),
        *_axes(DECODER, 1, contract.CODES),
    )


def _step_bucket(index: int, bucket: Bucket) -> DeclaredBucket:
    cond, target = (
        Place(file=CONFIG, pointer=f"/step_buckets/{index}/{key}") for key in ("cond", "target")
    )
    inputs = _axes(STEP, 2, contract.INPUT_IDS) + _axes(
        STEP, 1, contract.AUDIO_MASK, contract.VALID
    )
    outputs = _axes(STEP, 2, contract.TOKENS, contract.SCORES)
    dimensions = {
        "cond": Dimension(value=bucket.cond, places=[cond]),
        "target": Dimension(value=bucket.target, places=[target, *outputs]),
        "positions": Dimension(value=bucket.length, places=inputs),
    }
    return DeclaredBucket(graph=STEP, function=bucket.function, dimensions=dimensions)


def _decoder_bucket(index: int, frames: int, contents: Contents) -> DeclaredBucket:
    listed = Place(file=CONFIG, pointer=f"/decoder_frames/{index}")
    inputs = _axes(DECODER, 2, contract.CODES) + _axes(DECODER, 1, contract.FRAME_MASK)
    samples = frames * contents.codec.samples_per_frame
    dimensions = {
        "frames": Dimension(value=frames, places=[listed, *inputs]),
        "samples": Dimension(value=samples, places=_axes(DECODER, 1, contract.AUDIO)),
    }
    function = contract.decoder_function(frames)
    return DeclaredBucket(graph=DECODER, function=function, dimensions=dimensions)


def _axes(graph: str, axis: int, *tensors: str) -> list[Place]:
    return [Place(graph=graph, tensor=tensor, axis=axis) for tensor in tensors]
