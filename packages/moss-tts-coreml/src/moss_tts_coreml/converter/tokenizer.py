"""The SentencePiece model, and the same vocabulary as JSON, for Swift."""

import base64
import json
from importlib import resources
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from sentencepiece import sentencepiece_model_pb2

from bundle_spec import Draft
from coreml_model_kit.checkpoint import require_file
from coreml_model_kit.errors import CheckpointError
from moss_tts_coreml.contract import SWIFT_TOKENIZER, TOKENIZER


def write_tokenizer(draft: Draft, folder: Path, vocab_size: int) -> None:
    path = require_file(folder / TOKENIZER)
    try:
        model = sentencepiece_model_pb2.ModelProto.FromString(data := path.read_bytes())
    except DecodeError as error:
        raise CheckpointError(f"{path}: cut off, or not a SentencePiece model.") from error
    if model.trainer_spec.model_type != model.trainer_spec.BPE or len(model.pieces) > vocab_size:
        raise CheckpointError(f"{path}: expected a BPE model of at most {vocab_size} pieces.")

    draft.path(TOKENIZER).write_bytes(data)
    draft.manifest["tokenizers"] = {TOKENIZER: {"format": "sentencepiece"}}
    # Compact, since an app parses its megabyte at each start.
    compact = json.dumps(_for_swift(model), ensure_ascii=False, separators=(",", ":"))
    schema = resources.files("moss_tts_coreml") / "schemas/tokenizer_swift.schema.json"
    draft.write_text(SWIFT_TOKENIZER, compact, schema=schema)


def _for_swift(model: Any) -> dict[str, Any]:
    charsmap = model.normalizer_spec.precompiled_charsmap
    return {
        "format": "moss_sentencepiece_bpe_v1",
        "pieces": [{"text": p.piece, "score": p.score, "type": p.type} for p in model.pieces],
        "precompiled_charsmap": base64.b64encode(charsmap).decode(),
    }
