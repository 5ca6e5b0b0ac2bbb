"""Upstream's tokenizer, and a copy of it that speaks the pruned ids."""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from bundle_spec import Draft
from bundle_spec.text_files import read_text
from coreml_model_kit.checkpoint import read_optional, require_file, require_ids_below
from coreml_model_kit.errors import CheckpointError
from gemma_ru_coreml import contract
from gemma_ru_coreml.contract import BEGIN, BYTE_TOKENS, TOKENIZER_FOLDER, TURN_END, TURN_START

_TEMPLATE = "chat_template.jinja"
_SAMPLING = {"temperature": 1.0, "top_k": 64, "top_p": 0.95}  # upstream's


class Vocabulary:
    """The tokens that have a row in the model's tables, in upstream's ids."""

    def __init__(self, folder: Path, vocab_size: int) -> None:
        self._folder = folder
        path = require_file(folder / "tokenizer.json")
        text = read_text(path)
        try:
            self._tokenizer = Tokenizer.from_str(text)
            self._saved = json.loads(text)
            model, added = self._saved["model"], self._saved["added_tokens"]
            pairs = (m.split(" ") if isinstance(m, str) else m for m in model["merges"])
            self.ranks = {(left, right): rank for rank, (left, right) in enumerate(pairs)}
        except Exception as error:  # tokenizers raises bare Exceptions
            raise CheckpointError(f"{path}: cannot be read as BPE ({error}).") from error
        require_ids_below(vocab_size, model["vocab"], path)
        self._added = [token for token in added if token["id"] < vocab_size]
        self.ids: dict[str, int] = model["vocab"] | {t["content"]: t["id"] for t in self._added}
        self.pieces = {id: piece for piece, id in self.ids.items()}
        markers = (BEGIN, TURN_START, TURN_END)
        for piece in (*markers, contract.SPACE, *BYTE_TOKENS):
            if piece not in self.ids:
                raise CheckpointError(f"{path}: it lacks the token {piece}, which Gemma 4 has.")

        self._settings = read_optional(folder / "tokenizer_config.json")
        generation = read_optional(folder / "generation_config.json")
        self.sampling = {
            key: default if generation.get(key) is None else generation[key]
            for key, default in _SAMPLING.items()
        }
        # `text_config` names only <eos>, and a fine-tune may come without generation_config.json.
        declared = generation.get("eos_token_id")
        stops = [self.ids.get(name) for name in ("<eos>", TURN_END, "<|tool_response>")]
        stops += declared if isinstance(declared, list) else [declared]
        self.stop_ids: list[int] = [id for id in dict.fromkeys(stops) if id in self.pieces]
        named = [piece for value in self._settings.values() for piece in _named(value)]
        self.special = {token["id"] for token in self._added if token["special"]} | {
            *(self.ids[t["content"]] for t in self._added if t["content"] in (*markers, *named)),
            *self.stop_ids,
        }
        self._tokenizer.encode_special_tokens = True

    def encode(self, texts: Iterable[str]) -> list[int]:
        """The ids of all of them, in one list."""
        encodings = self._tokenizer.encode_batch_fast(list(texts), add_special_tokens=False)
        return [id for encoding in encodings for id in encoding.ids if id in self.pieces]

    def write_pruned(self, draft: Draft, kept: Sequence[int]) -> None:
        ids = {self.pieces[old]: new for new, old in enumerate(kept)}
        pruned = json.dumps(self._pruned(ids), ensure_ascii=False, separators=(",", ":"))
        draft.write_text(contract.TOKENIZER, pruned)

        # transformers would append a named token that is missing, past the end of the tables.
        settings = {"tokenizer_class": "GemmaTokenizer", "bos_token": BEGIN}
        for key, value in self._settings.items():
            if key.endswith("_tokens") and isinstance(value, dict):
                value = {role: piece for role, piece in value.items() if _all_in(piece, ids)}
            elif key.endswith("_tokens") and isinstance(value, list):
                value = [piece for piece in value if _all_in(piece, ids)]
            is_gone = key.endswith("_token") and not _all_in(value, ids)
            if not is_gone and key not in ("added_tokens_decoder", "processor_class"):
                settings[key] = value
        draft.write_json(f"{TOKENIZER_FOLDER}/tokenizer_config.json", settings)
        # swift-transformers wants a model's config beside the tokenizer.
        config = {"model_type": "gemma4_text", "vocab_size": len(kept)}
        config |= {f"{r}_token_id": ids[f"<{r}>"] for r in ("pad", "eos", "bos") if f"<{r}>" in ids}
        draft.write_json(f"{TOKENIZER_FOLDER}/config.json", config)
        if (self._folder / _TEMPLATE).is_file():
            draft.write_text(f"{TOKENIZER_FOLDER}/{_TEMPLATE}", read_text(self._folder / _TEMPLATE))
        draft.manifest["tokenizers"] = {
            contract.TOKENIZER: {"format": "huggingface", "vocabulary": "vocabulary"}
        }

    def _pruned(self, ids: dict[str, int]) -> dict[str, Any]:
        # No merge may spell a marker or a byte out of ordinary text.
        results = ids.keys() - {self.pieces[id] for id in self.special} - set(BYTE_TOKENS)
        merges = [[a, b] for a, b in self.ranks if a in ids and b in ids and a + b in results]
        added = [
            token | {"id": ids[token["content"]], "special": token["id"] in self.special}
            for token in self._added
            if token["content"] in ids
        ]
        return self._saved | {
            "added_tokens": added,
            "padding": None,  # training leaves these two set
            "truncation": None,
            "post_processor": _renumbered(self._saved.get("post_processor"), ids),
            "model": self._saved["model"] | {"vocab": ids, "merges": merges},
        }


def _named(setting: Any) -> list[str]:
    """The tokens that a value in tokenizer_config.json may name."""
    with suppress(TypeError, KeyError):
        setting = setting["content"]
    values = setting if isinstance(setting, list) else [setting]
    return [value for value in values if isinstance(value, str)]


def _all_in(setting: Any, ids: dict[str, int]) -> bool:
    return all(piece in ids for piece in _named(setting))


def _renumbered(node: Any, ids: dict[str, int]) -> Any:
    """A post-processor, with new ids wherever it lists tokens."""
    if isinstance(node, list):
        return [_renumbered(item, ids) for item in node]
    if not isinstance(node, dict):
        return node
    if {"ids", "tokens"} <= node.keys():
        return node | {"ids": [ids[piece] for piece in node["tokens"]]}
    return {key: _renumbered(value, ids) for key, value in node.items()}
