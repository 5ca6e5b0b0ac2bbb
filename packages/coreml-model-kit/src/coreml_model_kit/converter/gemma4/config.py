"""The sizes of a Gemma 4 text model, under the checkpoint's own names."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from coreml_model_kit.checkpoint.config import Fields, read_config
from coreml_model_kit.checkpoint.weights import Weights
from coreml_model_kit.errors import CheckpointError
from coreml_model_kit.llm_names import FULL, KINDS, SLIDING, Attention
from mlprogram.types import Shape

GEMMA4_TYPES = ("gemma4", "gemma4_text")

_NORMS = (
    "input_layernorm",
    "post_attention_layernorm",
    "pre_feedforward_layernorm",
    "post_feedforward_layernorm",
    "post_per_layer_input_norm",
)


@dataclass(frozen=True)
class RopeSettings:
    """Only the first `share` of the pairs turn."""

    theta: float
    share: float


@dataclass(frozen=True, kw_only=True)
class Gemma4Config:
    vocab_size: int
    hidden_size: int
    hidden_size_per_layer_input: int
    intermediate_size: int
    use_double_wide_mlp: bool
    num_attention_heads: int
    num_key_value_heads: int
    num_kv_shared_layers: int
    sliding_window: int
    max_position_embeddings: int
    rms_norm_eps: float
    final_logit_softcapping: float | None
    tie_word_embeddings: bool
    kinds: tuple[Attention, ...]  # of each layer
    head_dim: Mapping[Attention, int]
    rope: Mapping[Attention, RopeSettings]

    @classmethod
    def read(cls, folder: Path) -> Self:
        top = Fields(read_config(folder, *GEMMA4_TYPES), folder / "config.json")
        try:
            config = cls._parse(top.part("text_config") if top.get("text_config") else top)
            config._check_layers()
        except KeyError as error:
            raise CheckpointError(f"{top.file}: it lacks {error}.") from error
        except (ValueError, TypeError, AttributeError) as error:
            raise CheckpointError(f"{top.file}: {error}.") from error
        return config

    @classmethod
    def _parse(cls, fields: Fields) -> Self:
        fields.require(
            hidden_activation="gelu_pytorch_tanh",
            attention_bias=False,
            attention_k_eq_v=False,
            enable_moe_block=False,
            use_bidirectional_attention=(None, "vision"),
        )
        values, size = fields.values, fields.size
        kinds = {kind.layer_type: kind for kind in KINDS}
        types = values["layer_types"]
        if len(types) != size("num_hidden_layers") or set(types) != set(kinds):
            raise ValueError(f"expected layer_types to give each layer one of {', '.join(kinds)}")
        return fields.fill(
            cls,
            use_double_wide_mlp=values.get("use_double_wide_mlp", False),
            num_kv_shared_layers=int(values.get("num_kv_shared_layers", 0)),
            rms_norm_eps=fields.number("rms_norm_eps", 1e-6),
            final_logit_softcapping=values.get("final_logit_softcapping"),
            tie_word_embeddings=values.get("tie_word_embeddings", True),
            kinds=tuple(kinds[name] for name in types),
            head_dim={SLIDING: size("head_dim"), FULL: _global_head_dim(values)},
            rope={kind: _rope(values["rope_parameters"][kind.layer_type]) for kind in KINDS},
        )

    def _check_layers(self) -> None:
        if self.kinds[-1] != FULL:
            raise ValueError(f"expected the last layer to be {FULL.layer_type}")
        own = self.kinds[: max(self.first_shared, 0)]
        if self.num_kv_shared_layers < 0 or set(own) != set(KINDS):
            raise ValueError("expected both kinds of layer before the num_kv_shared_layers")
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("expected num_attention_heads to be a multiple of num_key_value_heads")

    @property
    def first_shared(self) -> int:
        """From this layer on, none has keys and values of its own."""
        return len(self.kinds) - self.num_kv_shared_layers

    def producer(self, kind: Attention) -> int:
        """The layer whose cache the shared layers of this kind read."""
        return max(layer for layer in range(self.first_shared) if self.kinds[layer] == kind)

    def open_weights(self, folder: Path, adapter: Path | None = None) -> Weights:
        shapes, dead = self.tensor_shapes(), self.dead_tensor_shapes()
        return Weights(folder, shapes, adapter, is_tied=self.tie_word_embeddings, dead=dead)

    def tensor_shapes(self) -> dict[str, Shape]:
        """Every tensor that the model reads, by its name after the text model's prefix."""
        hidden, width = self.hidden_size, self.hidden_size_per_layer_input
        all_layers = len(self.kinds) * width
        shapes: dict[str, Shape] = {
            "embed_tokens.weight": (self.vocab_size, hidden),
            "embed_tokens_per_layer.weight": (self.vocab_size, all_layers),
            "per_layer_model_projection.weight": (all_layers, hidden),
            "per_layer_projection_norm.weight": (width,),
            "norm.weight": (hidden,),
        }
        for layer in range(len(self.kinds)):
            shapes |= self._layer_shapes(layer)
            if layer < self.first_shared:
                shapes |= self._key_value_shapes(layer)
        return shapes

    def dead_tensor_shapes(self) -> dict[str, Shape]:
        """Upstream's file has keys and values for the shared layers too. A re-saved one has not."""
        shared = range(self.first_shared, len(self.kinds))
        return {n: shape for layer in shared for n, shape in self._key_value_shapes(layer).items()}

    def _layer_shapes(self, layer: int) -> dict[str, Shape]:
        hidden, width = self.hidden_size, self.hidden_size_per_layer_input
        size = self.head_dim[self.kinds[layer]]
        is_wide = self.use_double_wide_mlp and layer >= self.first_shared
        inner = self.intermediate_size * (2 if is_wide else 1)
        shapes: dict[str, Shape] = {
            **dict.fromkeys(_NORMS, (hidden,)),
            "self_attn.q_proj": (self.num_attention_heads * size, hidden),
            "self_attn.q_norm": (size,),
            "self_attn.o_proj": (hidden, self.num_attention_heads * size),
            "mlp.gate_proj": (inner, hidden),
            "mlp.up_proj": (inner, hidden),
            "mlp.down_proj": (hidden, inner),
            "per_layer_input_gate": (width, hidden),
            "per_layer_projection": (hidden, width),
        }
        weights = {f"layers.{layer}.{name}.weight": shape for name, shape in shapes.items()}
        return weights | {f"layers.{layer}.layer_scalar": (1,)}

    def _key_value_shapes(self, layer: int) -> dict[str, Shape]:
        size = self.head_dim[self.kinds[layer]]
        projection = (self.num_key_value_heads * size, self.hidden_size)
        shapes = {"k_proj": projection, "v_proj": projection, "k_norm": (size,)}
        return {f"layers.{layer}.self_attn.{name}.weight": shape for name, shape in shapes.items()}


def _global_head_dim(values: dict[str, Any]) -> int:
    """Newer transformers saves it for each global layer."""
    sizes = {layer["head_dim"] for layer in (values.get("per_layer_config") or {}).values()}
    if len(sizes) > 1:
        raise ValueError(f"expected one head_dim in per_layer_config, found {sorted(sizes)}")
    if sizes:
        return int(sizes.pop())
    return int(values["head_dim" if "per_layer_config" in values else "global_head_dim"])


def _rope(values: dict[str, Any]) -> RopeSettings:
    kind = values["rope_type"]
    if kind not in ("default", "proportional") or values.get("factor", 1) != 1:
        raise ValueError(f"expected rope_type default or proportional, unscaled; found {values}")
    share = values.get("partial_rotary_factor", 1) if kind == "proportional" else 1
    return RopeSettings(float(values["rope_theta"]), float(share))
