"""The runtime's public face."""

from collections.abc import Iterable
from typing import Unpack

from bundle_spec import BundleError, ComputeUnitsChoice, Session
from mlprogram import Engine, InputError
from mlprogram.types import StrPath
from zenz_coreml import contract
from zenz_coreml.runtime.bundle import open_bundle, variants_in
from zenz_coreml.runtime.drafts import DraftCheck, check_draft
from zenz_coreml.runtime.prompt import Conditions, build_prompt, require_usable, to_katakana
from zenz_coreml.runtime.scorer import open_scorer
from zenz_coreml.runtime.search import Conversion, Search
from zenz_coreml.runtime.tokenizer import Tokenizer

_MAX_CHARACTERS = 16 * contract.MAX_CONTEXT  # no context holds more, so it is not even tokenized
_MAX_CANDIDATES = 100


class Pipeline:
    """Converts readings, in hiragana or katakana, with one variant of a bundle.

    It keeps the cache for the prefix that each call shares with the last, so one pipeline follows
    a text field keystroke by keystroke. It is not for several threads at once.
    """

    def __init__(
        self,
        bundle: StrPath,
        *,
        variant: contract.VariantName | None = None,
        engine: Engine = "auto",
        compute_units: ComputeUnitsChoice = None,
    ) -> None:
        session = open_bundle(bundle, engine, compute_units)
        available = variants_in(session)
        self.variant = variant or available[0]
        if self.variant not in available:
            raise BundleError(f"{bundle}: no variant {variant}. It has: {', '.join(available)}.")
        self._tokenizer = open_tokenizer(session)
        model = session.model(self.variant)
        self.engine = model.engine
        self._scorer = open_scorer(model, can_rewind=_is_ours(session))

    @property
    def computed_tokens(self) -> int:
        """How many positions the model has computed so far. The cache keeps this low."""
        return self._scorer.computed_tokens

    def convert(
        self, reading: str, *, max_tokens: int | None = None, **conditions: Unpack[Conditions]
    ) -> Conversion:
        """The greedy conversion. By default its length is limited by the reading's."""
        return self.candidates(reading, count=1, max_tokens=max_tokens, **conditions)[0]

    def candidates(
        self,
        reading: str,
        *,
        count: int = 5,
        max_tokens: int | None = None,
        **conditions: Unpack[Conditions],
    ) -> list[Conversion]:
        """Up to `count` different texts: the greedy one, then others by falling probability."""
        if not 1 <= count <= _MAX_CANDIDATES:
            raise InputError(f"Expected 1 to {_MAX_CANDIDATES} candidates, found {count}.")
        if max_tokens is not None and max_tokens < 1:
            raise InputError(f"Expected a token limit of at least 1, found {max_tokens}.")
        prompt = self._prompt(reading, conditions)
        katakana = self._usable(to_katakana(reading), "reading")
        return Search(self._scorer, self._tokenizer, prompt, katakana, max_tokens).best(count)

    def check(self, reading: str, draft: str, **conditions: Unpack[Conditions]) -> DraftCheck:
        """Whether the model would write `draft`, and if not, how it would begin. One pass."""
        prompt = self._prompt(reading, conditions)
        return check_draft(self._scorer, self._tokenizer, prompt, self._usable(draft, "draft"))

    def score(
        self, reading: str, drafts: Iterable[str], **conditions: Unpack[Conditions]
    ) -> list[float]:
        """Each draft's log-probability. The prompt is computed once, and each draft in one pass."""
        if isinstance(drafts, str):
            raise TypeError("drafts must be a list of strings, not one string")
        return [self.check(reading, draft, **conditions).log_probability for draft in drafts]

    def reset(self) -> None:
        """Forget the cache. Results do not depend on it."""
        self._scorer.reset()

    def _prompt(self, reading: str, conditions: Conditions) -> list[int]:
        _check_length(reading, "reading")
        return self._tokenizer.encode(build_prompt(reading, conditions, self._tokenizer.can_encode))

    def _usable(self, text: str, what: str) -> str:
        _check_length(text, what)
        return require_usable(text, what, self._tokenizer.can_encode)


def open_tokenizer(session: Session) -> Tokenizer:
    # The published `hf_manifest.json` has other fields than ours.
    end_id = session.read_json(contract.CONFIG).get("end_token_id") if _is_ours(session) else None
    return session.read(contract.TOKENIZER, lambda path: Tokenizer(path, end_id))


def _is_ours(session: Session) -> bool:
    """The published bundle is not ours even after `coreml-bundle init` has described it."""
    return contract.NAME in session.manifest.get("tools", {})


def _check_length(text: str, what: str) -> None:
    if len(text) > _MAX_CHARACTERS:
        raise InputError(f"The {what} is too long: {len(text):,} characters. Convert it in parts.")
