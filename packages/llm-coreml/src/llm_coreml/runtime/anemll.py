"""The host's part in ANEMLL's layout. It sends the worst that ANEMLL's own runtimes send."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bundle_spec import Session
from coreml_model_kit.llm_names import EMBEDDING, HIDDEN
from coreml_model_kit.runtime import Host
from llm_coreml.contract import Anemll
from mlprogram.types import Array


class AnemllHost(Host):
    @classmethod
    def of(cls, config: Mapping[str, Any], windows: Mapping[str, int | None]) -> "AnemllHost":
        return cls(
            embeddings={},
            rope={},
            windows={**windows, Anemll.CAUSAL_MASK: None},
            mask_value=-np.inf,
            vocabulary=config["vocab_size"],
            min_prefill=config["prefill"]["min_tokens"],
            hidden_out=Anemll.HIDDEN_OUT,
            logits=config["logits"],
            has_one_state=True,
            prefills_whole_prompts=True,
        )

    def embedding(self, session: Session, id: int) -> Array:
        ids = np.array([[id]], np.int32)
        return session.model(EMBEDDING).predict({Anemll.INPUT_IDS: ids})[HIDDEN]

    def inputs(
        self,
        session: Session,
        ids: Sequence[int],
        start: int,
        length: int,
        context: int,
        parents: Sequence[int] = (),
    ) -> dict[str, Array]:
        """A padding row sees nothing, and a single step is shown one key too many."""
        positions = np.arange(start, start + length, dtype=np.int32)
        is_shown = np.arange(context) <= positions[:, None] + (length == 1)
        is_shown[len(ids) :] = False
        return {
            Anemll.INPUT_IDS: np.array([[*ids, *[0] * (length - len(ids))]], np.int32),
            Anemll.POSITION_IDS: positions,
            Anemll.CAUSAL_MASK: np.where(is_shown, 0, self.mask_value).astype(np.float32)[
                None, None
            ],
            Anemll.CURRENT_POS: positions[:1],
        }
