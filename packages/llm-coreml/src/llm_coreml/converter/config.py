"""A checkpoint's sizes and tensors, under its own names. What cannot be honoured is refused."""

from pathlib import Path
from typing import NamedTuple

from coreml_model_kit.checkpoint import Adapter, Fields, Tensors, Weights, read_config
from coreml_model_kit.converter import layers, read_rope
from coreml_model_kit.errors import CheckpointError
from coreml_model_kit.llm_names import FULL, KINDS, SLIDING, TOKENS, Attention
from llm_coreml.converter.families import FAMILIES, RARE_SETTINGS
from mlprogram.types import Array, Shape

_DEFAULTS = {"rope_theta": 1e4, "rms_norm_eps": 1e-6, "max_position_embeddings": 131_072}


class BlockNames(NamedTuple):
    """A block, the norm before it, its last matrix, and any norm after that."""

    name: str
    norm: str
    last: str
    post_norm: str | None = None


class Config:
    def __init__(self, folder: Path) -> None:
        stated = read_config(folder, *FAMILIES)
        self.model_type: str = stated["model_type"]
        self.family = family = FAMILIES[self.model_type]
        unread = {key: None for key in RARE_SETTINGS if key not in family.reads}
        settings = {**_DEFAULTS, **family.defaults, **stated, **family.fixed, **unread}
        fields = Fields(settings, folder / "config.json")
        fields.require(
            quantization_config=None,
            attn_logit_softcapping=None,
            use_bidirectional_attention=(False, None),
            **{family.activation_key: family.activation},
        )
        try:
            self._read(fields)
        except (LookupError, TypeError, AttributeError, ZeroDivisionError) as error:
            raise CheckpointError(f"{fields.file}: a setting is malformed ({error}).") from error

    def _read(self, fields: Fields) -> None:
        get, size, family = fields.get, fields.size, self.family
        self.vocab_size, self.hidden_size = size("vocab_size"), size("hidden_size")
        self.intermediate_size = size("intermediate_size")
        self.max_position_embeddings = size("max_position_embeddings")
        self.rms_norm_eps = fields.number("rms_norm_eps")
        self.heads = heads = size("num_attention_heads")
        groups = "num_key_value_heads"
        self.kv_heads = fields.divisor(groups, heads) if get(groups) else heads
        self.head_dim = size("head_dim") if get("head_dim") else self.hidden_size // heads
        if self.head_dim % 2:
            raise fields.fail("head_dim", "an even size")
        self.is_tied = bool(get("tie_word_embeddings"))
        self.biased = {*family.biased}
        self.biased |= {"q_proj", "k_proj", "v_proj", "o_proj"} if get("attention_bias") else set()
        self.biased |= {"gate_proj", "up_proj", "down_proj"} if get("mlp_bias") else set()
        scalar = "query_pre_attn_scalar"
        self.query_scale = (fields.number(scalar) if get(scalar) else self.head_dim) ** -0.5
        self.embedding_scale = self.hidden_size**0.5 if family.scales_embeddings else 1.0
        self.logit_cap = get("final_logit_softcapping")

        self.layers = range(size("num_hidden_layers"))
        self.has_rope = [family.has_rope(fields.values, layer) for layer in self.layers]
        slides = (
            get("sliding_window") and family.is_sliding(fields.values, i) for i in self.layers
        )
        kinds = {kind.layer_type: kind for kind in KINDS}
        types = get("layer_types") or [(SLIDING if each else FULL).layer_type for each in slides]
        if len(types) != len(self.layers) or not kinds.keys() >= set(types):
            raise fields.fail("layer_types", f"{' or '.join(kinds)} for each layer")
        self.kinds = [kinds[name] for name in types]
        self.windows = {
            k.mask: size("sliding_window") if k == SLIDING else None for k in self.kinds
        }
        turning = {kind for kind, turns in zip(self.kinds, self.has_rope, strict=True) if turns}
        self._rope = {kind: self._read_rope(fields, kind) for kind in KINDS if kind in turning}

    def _read_rope(self, fields: Fields, kind: Attention) -> tuple[Array, float]:
        """From `rope_parameters`, for all layers or by kind, or from the keys that it replaced."""
        is_local = kind == SLIDING and fields.get("rope_local_base_freq")
        key = "rope_scaling" if fields.get("rope_scaling") and not is_local else "rope_parameters"
        given = fields.get(key) or {}
        given = given.get(kind.layer_type) or given
        defaults = {
            "rope_type": given.get("type", "default"),
            "rope_theta": fields.get("rope_local_base_freq" if is_local else "rope_theta"),
            "partial_rotary_factor": fields.get("partial_rotary_factor"),
            "original_max_position_embeddings": self.max_position_embeddings,
        }
        return read_rope(Fields(defaults | given, fields.file, f"/{key}"), self.head_dim)

    def rope_tables(self, positions: int) -> dict[Attention, tuple[Array, Array]]:
        """cos and sin, [positions, head size], for each kind of layer that uses them."""
        return {
            kind: (cos * gain, sin * gain)
            for kind, (frequencies, gain) in self._rope.items()
            for cos, sin in [layers.rope_tables(frequencies, positions)]
        }

    def blocks(self, layer: int) -> tuple[BlockNames, BlockNames]:
        """Attention, and the MLP."""
        attention = ["self_attn", "input_layernorm", "self_attn.o_proj"]
        mlp = ["mlp", "post_attention_layernorm", "mlp.down_proj"]
        if self.family.has_post_norms:
            attention.append("post_attention_layernorm")
            mlp = [
                "mlp",
                "pre_feedforward_layernorm",
                "mlp.down_proj",
                "post_feedforward_layernorm",
            ]
        first, second = ([f"layers.{layer}.{name}" for name in each] for each in (attention, mlp))
        return BlockNames(*first), BlockNames(*second)

    def layer_shapes(self) -> dict[str, Shape]:
        hidden, inner, size = self.hidden_size, self.intermediate_size, self.head_dim
        shapes: dict[str, Shape] = {
            "input_layernorm": (hidden,),
            "post_attention_layernorm": (hidden,),
            "self_attn.q_proj": (self.heads * size, hidden),
            "self_attn.k_proj": (self.kv_heads * size, hidden),
            "self_attn.v_proj": (self.kv_heads * size, hidden),
            "self_attn.o_proj": (hidden, self.heads * size),
            "mlp.gate_proj": (inner, hidden),
            "mlp.up_proj": (inner, hidden),
            "mlp.down_proj": (hidden, inner),
        }
        if self.family.has_qk_norm:
            shapes |= {"self_attn.q_norm": (size,), "self_attn.k_norm": (size,)}
        if self.family.has_post_norms:
            shapes |= {f"{when}_feedforward_layernorm": (hidden,) for when in ("pre", "post")}
        biased = [name for name in shapes if name.rpartition(".")[2] in self.biased]
        weights = {f"{name}.weight": shape for name, shape in shapes.items()}
        return weights | {f"{name}.bias": shapes[name][:1] for name in biased}

    def open_weights(self, folder: Path, adapter: Path | None) -> Weights:
        shapes = {TOKENS: (self.vocab_size, self.hidden_size), "norm.weight": (self.hidden_size,)}
        for layer in self.layers:
            shapes |= {f"layers.{layer}.{n}": shape for n, shape in self.layer_shapes().items()}
        tensors = Tensors(folder)
        tensors.skip("*.rotary_emb.inv_freq")  # older checkpoints store it
        prefix = "" if TOKENS in tensors else "model."
        weights = Weights(tensors, shapes, prefix=prefix, is_tied=self.is_tied)
        if adapter:
            weights.adapter = Adapter(adapter, weights.shapes, lambda p: p.removeprefix("model."))
        return weights
