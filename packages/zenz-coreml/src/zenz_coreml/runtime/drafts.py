"""Checking a dictionary's draft in one pass, which is how input methods use zenz."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from zenz_coreml.runtime.scorer import Scorer
from zenz_coreml.runtime.search import log_probabilities
from zenz_coreml.runtime.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class DraftCheck:
    """What the model makes of a draft.

    - "accepted": it would write the draft, token for token, and `prefix` is the draft.
    - "prefix": it would begin with `prefix`. Search the dictionary again for such a text.
    - "end": it would write `prefix`, a part of the draft, and stop.

    `prefix` is UTF-8 that may end inside a character. `log_probability` is that of the whole draft
    followed by the end token.
    """

    outcome: Literal["accepted", "prefix", "end"]
    prefix: bytes
    log_probability: float


def check_draft(scorer: Scorer, tokenizer: Tokenizer, prompt: list[int], draft: str) -> DraftCheck:
    tokens = tokenizer.encode(draft)
    rows = log_probabilities(scorer, prompt + tokens, len(prompt) - 1)  # [tokens + 1, vocabulary]
    total = float(rows[np.arange(len(rows)), [*tokens, tokenizer.end_id]].sum())
    # The last row is not checked: the dictionary knows that its draft covers the whole reading.
    for position, drafted in enumerate(tokens):
        if (chosen := int(rows[position].argmax())) != drafted:
            prefix = tokenizer.to_bytes([*tokens[:position], chosen])
            goes_on = tokenizer.is_text(chosen)
            return DraftCheck(
                outcome="prefix" if goes_on else "end", prefix=prefix, log_probability=total
            )
    return DraftCheck(outcome="accepted", prefix=draft.encode(), log_probability=total)
