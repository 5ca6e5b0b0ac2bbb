"""The licence texts, the NOTICE and the credits that the weights may be shared under."""

import logging
from collections.abc import Sequence
from pathlib import Path

from bundle_spec import Draft
from bundle_spec.spec import License
from bundle_spec.text_files import decode, read_bytes
from coreml_model_kit.checkpoint import Checkpoint
from coreml_model_kit.converter import NOTICE, write_notice
from mlprogram import InputError
from mlprogram.types import StrPath
from omnivoice_coreml.contract import CODEC_FOLDER

BOSON, LLAMA = "LICENSE-Boson-Higgs-Audio-2", "LICENSE-Meta-Llama-3"
SUMMARY = "OmniVoice weights: CC-BY-NC-4.0. Audio decoder: Boson Higgs Audio 2 Community License."

# How each text is known. Boson's comes first, since it names Meta's too.
_TITLES = {BOSON: "Higgs Audio 2 Community License", LLAMA: "Meta Llama 3 Community License"}
_STEP_CREDIT = (
    "step is converted from OmniVoice by k2-fsa, whose weights are licensed under CC BY-NC: "
    "non-commercial use only, with attribution. https://creativecommons.org/licenses/by-nc/4.0/"
)
# The licences prescribe the wording of these three.
_CODEC_CREDIT = (
    "Built with Higgs Materials licensed from Boson AI USA, Inc., Copyright Boson AI USA, Inc., "
    "All Rights Reserved and Meta Llama 3 licensed under the Meta Llama 3 Community License, "
    "Copyright Meta Platforms, Inc., All Rights Reserved."
)
_LLAMA_NOTICE = (
    "Meta Llama 3 is licensed under the Meta Llama 3 Community License, "
    "Copyright © Meta Platforms, Inc. All Rights Reserved."
)
_BOSON_NOTICE = (
    "Boson Higgs Audio 2 is licensed under the Boson Community License, "
    "Copyright © Boson AI USA, Inc. All Rights Reserved."
)
_CREDITS = f"""\
{_STEP_CREDIT}

HiggsAudio2Decoder is converted from the decoder of Boson AI's Higgs Audio 2 tokenizer.
{_CODEC_CREDIT}

{_LLAMA_NOTICE}
{_BOSON_NOTICE}

The duration rules in omnivoice.json are from OmniVoice's code (Xiaomi Corp., Apache-2.0).
Each file in voices/ records its own source."""
_CHANGES = (
    "with the weights rounded to fp16, and with normalisation, attention, guidance, Snake and the "
    "transposed convolutions rewritten for the Neural Engine"
)

_log = logging.getLogger(__name__)


def write_licenses(
    draft: Draft, checkpoint: Checkpoint, given: Sequence[StrPath], *, is_compressed: bool
) -> None:
    """A text that is `given` wins over the checkpoint's, and that over one already in the draft."""
    if (shipped := checkpoint.folder / CODEC_FOLDER / "LICENSE").is_file():
        draft.write_text(BOSON, _read_english(shipped))
    for path in given:
        text = _read_english(Path(path))
        draft.write_text(_name_of(text, path), text)
    changes = f"{_CHANGES}; step's layers are compressed" if is_compressed else _CHANGES
    write_notice(draft, _CREDITS, changes)
    draft.manifest["licenses"] = [
        License(id="CC-BY-NC-4.0", files=[NOTICE], credit=_STEP_CREDIT),
        License(id="LicenseRef-Boson-Higgs-Audio-2", files=[BOSON], credit=_CODEC_CREDIT),
        License(id="LicenseRef-Meta-Llama-3", files=[LLAMA], credit=_LLAMA_NOTICE),
    ]

    _log.warning("OmniVoice's weights are licensed under CC BY-NC: non-commercial use only.")
    if missing := [name for name in _TITLES if not (draft.folder / name).exists()]:
        _log.warning(
            "The checkpoint has no text for %s. `push` will refuse the bundle until you build it "
            "with --license-file.",
            " or ".join(missing),
        )


def _name_of(text: str, path: StrPath) -> str:
    words = " ".join(text.lower().split())
    for name, title in _TITLES.items():
        if title.lower() in words:
            return name
    raise InputError(f"{path}: expected the text of the {' or the '.join(_TITLES.values())}.")


def _read_english(path: Path) -> str:
    """These texts are ASCII but for their quotes, which Windows may have saved in its own way."""
    return decode(read_bytes(path), str(path), encoding="cp1252", is_one_of_several=True)[0]
