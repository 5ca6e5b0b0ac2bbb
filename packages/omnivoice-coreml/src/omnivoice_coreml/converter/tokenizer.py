"""Upstream's tokenizer, which goes into the bundle as it is."""

from pathlib import Path

from tokenizers import Tokenizer

from bundle_spec import Draft
from bundle_spec.text_files import read_text
from coreml_model_kit.checkpoint import require_file, require_ids_below
from coreml_model_kit.errors import CheckpointError
from omnivoice_coreml.contract import SPECIAL_TOKENS, TOKENIZER

_SETTINGS = "tokenizer_config.json"  # swift-transformers loads no tokenizer without it


def copy_tokenizer(draft: Draft, folder: Path, vocab_size: int) -> dict[str, int]:
    """Returns the ids of the special tokens."""
    path = require_file(folder / TOKENIZER)
    source = read_text(path)
    try:
        ids = Tokenizer.from_str(source).get_vocab()
    except Exception as error:  # tokenizers raises bare Exceptions
        raise CheckpointError(f"{path}: it cannot be read as a tokenizer ({error}).") from error
    if missing := [token for token in SPECIAL_TOKENS if token not in ids]:
        raise CheckpointError(f"{path}: it lacks {missing[0]}, so it is not OmniVoice's.")
    require_ids_below(vocab_size, ids, path)
    draft.write_text(TOKENIZER, source)
    draft.write_text(_SETTINGS, read_text(require_file(folder / _SETTINGS)))
    draft.manifest["tokenizers"] = {
        TOKENIZER: {"format": "huggingface", "vocabulary": "vocabulary"}
    }
    draft.add_dimension("vocabulary", vocab_size)
    return {token: ids[token] for token in SPECIAL_TOKENS}
