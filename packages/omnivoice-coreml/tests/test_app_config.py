import functools
import operator

import pytest
from omnivoice_support import change_json

from bundle_spec import BundleError
from omnivoice_coreml import Pipeline

NUMBERS = [
    *("sample_rate", "samples_per_frame", "codebooks", "audio_vocab", "mask_id", "t_shift"),
    *("guidance_scale", "layer_penalty", "position_temperature", "quality_steps/low"),
    *("step_buckets/0/cond", "step_buckets/0/target", "decoder_frames/0"),
    *("special_tokens/<|text_end|>", "duration/weights/latin", "duration/weights/mark"),
    *("duration/ranges/0/0", "duration/fallback_reference/frames"),
    *("duration/low_threshold", "duration/boost_strength"),
]


@pytest.mark.parametrize(
    ("pointer", "value"),
    [
        *((pointer, value) for pointer in NUMBERS for value in (10**12, -(10**12))),
        *((key, 7) for key in ("sample_rate", "samples_per_frame", "codebooks", "mask_id")),
        *((key, 1e-300) for key in ("t_shift", "position_temperature", "duration/boost_strength")),
        ("step_buckets/0/cond", 7),
        ("decoder_frames/0", 7),
        ("duration/weights/latin", 0),
        ("duration/fallback_reference/text", "\u0301"),
    ],
)
def test_an_absurd_value_is_refused_by_its_key(copy, pointer, value):
    *path, last = (int(key) if key.isdigit() else key for key in pointer.split("/"))

    def change(config):
        functools.reduce(operator.getitem, path, config)[last] = value

    change_json(copy / "omnivoice.json", change)
    with pytest.raises(BundleError, match=f"omnivoice.json#/{pointer.split('/')[0]}"):
        Pipeline(copy, engine="numpy").stream("Hi.")
