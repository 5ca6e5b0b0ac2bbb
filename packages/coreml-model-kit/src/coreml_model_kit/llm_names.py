"""The names that every language model's converter, runtime and command line agree on."""

from dataclasses import dataclass
from typing import Literal

HEAD = "head"  # a graph, and its role
EMBEDDING = "embedding"  # the role of a graph that looks tokens up, in a layout that has one
TOKEN_EMBEDDING = "token_embedding"
PER_LAYER_EMBEDDING = "per_layer_embedding"
PER_LAYER_INPUTS = "per_layer_inputs"
HIDDEN = "hidden_states"
HIDDEN_OUT = "hidden_states_out"
POSITION = "position"
LOGITS = "logits"
CACHE = "kv_cache"
TIED_TABLE = "embed_tokens"  # a sidecar that has no file, but lies in the head's weights
TIED_SCALES = "sidecars/embed_tokens_scales.bin"
CALIBRATION_IDS = "sidecars/calibration_ids.npy"
SUCCESSORS = "sidecars/successors.npy"  # what the model predicts after one or two tokens
SUCCESSORS_KEPT = 8
ANY_TOKEN = -1  # in that table, for the first of the two

# In a checkpoint.
TOKENS = "embed_tokens.weight"
LM_HEAD = "lm_head.weight"
TABLES = {TOKEN_EMBEDDING: "embed_tokens", PER_LAYER_EMBEDDING: "embed_tokens_per_layer"}
"""The inputs that are rows of a table, with that table's name. Only Gemma 4 has the second."""

MAX_AXIS = 16384  # the longest that most Neural Engines take

Role = Literal["decode", "prefill"]
Prefill = Literal["auto", "always", "never"]
Rows = int | Literal["auto"]
"""How many tokens a call of a reply takes: guesses fill the rows after the first."""


@dataclass(frozen=True)
class Attention:
    """One kind of layer, and the names of the tensors that each kind has for itself."""

    name: Literal["sliding", "full"]

    @property
    def layer_type(self) -> str:
        return f"{self.name}_attention"

    @property
    def mask(self) -> str:
        return f"mask_{self.name}"

    @property
    def rotation(self) -> tuple[str, str]:
        return f"cos_{self.name}", f"sin_{self.name}"

    @property
    def cache(self) -> str:
        return f"{CACHE}_{self.name}"

    @property
    def shared(self) -> tuple[str, str]:
        return f"shared_keys_{self.name}", f"shared_values_{self.name}"


SLIDING, FULL = KINDS = Attention("sliding"), Attention("full")


def rope_path(tensor: str) -> str:
    return f"sidecars/{tensor}.npy"
