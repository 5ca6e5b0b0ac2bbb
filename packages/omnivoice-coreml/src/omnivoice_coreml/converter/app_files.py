"""What the bundle says about itself: the app's config, and its description."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from bundle_spec import Draft
from omnivoice_coreml import contract
from omnivoice_coreml.contract import CONFIG, Bucket
from omnivoice_coreml.converter import licenses
from omnivoice_coreml.converter.checkpoint import CodecConfig, Config
from omnivoice_coreml.converter.duration_rules import duration_rules

_DESCRIPTION = (
    "OmniVoice, a masked-diffusion speech model for over 600 languages, converted to Core ML for "
    "the Neural Engine. For non-commercial use only (CC BY-NC). Load both models with "
    "cpuAndNeuralEngine: without the GPU, an app can go on speaking in the background."
)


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
