"""The `tokenizer/` folder, in the form that swift-transformers is known to load."""

from dataclasses import dataclass
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

from bundle_spec import Draft
from bundle_spec.strict_json import read_json
from bundle_spec.text_files import read_text
from coreml_model_kit.checkpoint import require_file, require_ids_below
from coreml_model_kit.errors import CheckpointError
from zenz_coreml.contract import END_TOKEN, TOKENIZER, TOKENIZER_FOLDER

# zenz's special tokens, then GPT-2's. They are found by name: the checkpoint declares wrong ids.
_SPECIAL_TOKENS = {
    "unk_token": ("[UNK]", "<|endoftext|>"),
    "pad_token": ("[PAD]",),
    "bos_token": ("<s>", "<|endoftext|>"),
    "eos_token": (END_TOKEN, "<|endoftext|>"),
}


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Tokenizer
    special: dict[str, str]  # as in special_tokens_map.json

    @property
    def end_id(self) -> int:
        return self.tokenizer.token_to_id(self.special["eos_token"])


def read_vocabulary(folder: Path, vocab_size: int) -> Vocabulary:
    """From `vocab.json` and `merges.txt`, as upstream has them, or else from `tokenizer.json`."""
    try:
        ids, merges = _read_bpe(folder)
        tokenizer = Tokenizer(
            models.BPE(ids, merges, continuing_subword_prefix="", end_of_word_suffix="")
        )
    except CheckpointError:
        raise
    except Exception as error:  # tokenizers raises bare Exceptions
        raise CheckpointError(f"{folder}: its tokenizer cannot be read ({error}).") from error
    special = {
        role: found
        for role, names in _SPECIAL_TOKENS.items()
        if (found := next((name for name in names if name in ids), None))
    }
    if "eos_token" not in special:
        raise CheckpointError(f"{folder}: expected the end token {END_TOKEN} in its vocabulary.")
    require_ids_below(vocab_size, ids, folder)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    # transformers 5 would write TemplateProcessing here, which Swift is not known to accept.
    tokenizer.post_processor = processors.ByteLevel(trim_offsets=False)
    tokenizer.decoder = decoders.ByteLevel()
    names = sorted(set(special.values()), key=ids.__getitem__)
    tokenizer.add_special_tokens([AddedToken(name, normalized=True) for name in names])
    return Vocabulary(tokenizer, special)


def _read_bpe(folder: Path) -> tuple[dict[str, int], list[tuple[str, ...]]]:
    if not (folder / "vocab.json").exists() and (folder / "tokenizer.json").exists():
        saved = read_json(require_file(folder / "tokenizer.json"))
        ids = saved["model"]["vocab"] | {t["content"]: t["id"] for t in saved["added_tokens"]}
        merges = saved["model"]["merges"]
    else:
        ids = read_json(require_file(folder / "vocab.json"))
        lines = read_text(require_file(folder / "merges.txt")).splitlines()
        merges = [line for line in lines if line and not line.startswith("#version")]
    return ids, [tuple(pair.split(" ") if isinstance(pair, str) else pair) for pair in merges]


def write_tokenizer(draft: Draft, vocabulary: Vocabulary) -> None:
    tokenizer = vocabulary.tokenizer
    draft.write_text(TOKENIZER, tokenizer.to_str())
    try:
        tokenizer.model.save(str(draft.path(TOKENIZER).parent))  # vocab.json and merges.txt
    except Exception as error:  # a bare one, for a full disk too
        raise OSError(str(error)) from error
    draft.write_json(f"{TOKENIZER_FOLDER}/special_tokens_map.json", vocabulary.special)
    settings = {
        "tokenizer_class": "GPT2Tokenizer",
        "add_bos_token": False,
        "add_prefix_space": False,
        "clean_up_tokenization_spaces": False,
    }
    draft.write_json(f"{TOKENIZER_FOLDER}/tokenizer_config.json", settings | vocabulary.special)
    draft.manifest["tokenizers"] = {
        TOKENIZER: {"format": "huggingface", "vocabulary": "vocabulary"}
    }
