"""A checkpoint's sizes and tensors, in Llama's terms. What cannot be honoured is refused."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from coreml_model_kit.checkpoint import Fields, read_config
from coreml_model_kit.converter import Rope, Source, read_rope
from coreml_model_kit.errors import CheckpointError
from coreml_model_kit.llm_names import FULL, KINDS, LM_HEAD, SLIDING, TOKENS, Attention
from llm_coreml.converter.families import FAMILIES, RARE_SETTINGS, WITH_TOWERS
from llm_coreml.converter.weights import LlamaWeights
from mlprogram.types import Array, Shape

_DEFAULTS = {"rope_theta": 1e4, "rms_norm_eps": 1e-6, "max_position_embeddings": 131_072}
_TRAINED = "original_max_position_embeddings"


class BlockNames(NamedTuple):
    """A block, and the modules around and in it."""

    name: str
    norm: str  # before it
    readers: tuple[str, ...]  # the matrices that take the norm's output
    inner: str  # the reader whose scale passes unchanged to the input of `last`
    last: str
    post_norm: str | None = None

    @classmethod
    def of(
        cls, layer: int, name: str, norm: str, matrices: str, post_norm: str | None = None
    ) -> "BlockNames":
        """`matrices` has the first word of each `_proj`. It ends with `inner` and `last`."""
        at = f"layers.{layer}"
        *readers, last = (f"{at}.{name}.{part}_proj" for part in matrices.split())
        after = post_norm and f"{at}.{post_norm}"
        return cls(f"{at}.{name}", f"{at}.{norm}", tuple(readers), readers[-1], last, after)


class Config:
    other_layer_types: tuple[str, ...] = ()  # besides the kinds of attention

    def __init__(self, folder: Path) -> None:
        stated = _text_settings(folder)
        self.model_type: str = stated.get("model_type")
        self.family = family = FAMILIES[self.model_type]
        unread = {key: None for key in RARE_SETTINGS if key not in family.reads}
        settings = {**_DEFAULTS, **family.defaults, **stated.values, **family.fixed, **unread}
        fields = replace(stated, values=settings)
        fields.require(
            attn_logit_softcapping=None,
            use_bidirectional_attention=(False, None),
            **{family.activation_key: family.activation},
        )
        try:
            self._read(replace(fields, values={**settings, **family.translate(fields)}))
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

        def number(key: str, default: float) -> float:
            return default if get(key) is None else fields.number(key)

        scalar = number("query_pre_attn_scalar", self.head_dim)
        self.query_scale = number("attention_multiplier", scalar**-0.5)
        root = self.hidden_size**0.5
        self.embedding_scale = number(
            "embedding_multiplier", root if family.scales_embeddings else 1
        )
        self._residual_scale = number("residual_multiplier", 1)
        self.logit_scale = 1 / number("logits_scaling", 1)
        self.logit_cap = get("final_logit_softcapping")
        self._read_layers(fields)

    def _read_layers(self, fields: Fields) -> None:
        get, size, family = fields.get, fields.size, self.family
        self.layers = range(size("num_hidden_layers"))
        self.has_rope = [family.has_rope(fields.values, layer) for layer in self.layers]
        slides = (
            get("sliding_window") and family.is_sliding(fields.values, i) for i in self.layers
        )
        kinds = {kind.layer_type: kind for kind in KINDS}
        types = get("layer_types") or [(SLIDING if each else FULL).layer_type for each in slides]
        known = (*kinds, *self.other_layer_types)
        if len(types) != len(self.layers) or not set(known) >= set(types):
            raise fields.fail("layer_types", f"{' or '.join(known)} for each layer")
        self.kinds = {layer: kinds[name] for layer, name in enumerate(types) if name in kinds}
        self.windows = {
            k.mask: size("sliding_window") if k == SLIDING else None for k in self.kinds.values()
        }
        turning = {kind for layer, kind in self.kinds.items() if self.has_rope[layer]}
        self._rope = {kind: self._read_rope(fields, kind) for kind in KINDS if kind in turning}

    def _read_rope(self, fields: Fields, kind: Attention) -> Rope:
        """From `rope_parameters`, for all layers or by kind, or from the keys that it replaced."""
        is_local = kind == SLIDING and fields.get("rope_local_base_freq")
        key = "rope_scaling" if fields.get("rope_scaling") and not is_local else "rope_parameters"
        given = fields.get(key) or {}
        given = given.get(kind.layer_type) or given
        values = {
            "rope_theta": fields.get("rope_local_base_freq" if is_local else "rope_theta"),
            "partial_rotary_factor": fields.get("partial_rotary_factor") or 1,
            _TRAINED: self.max_position_embeddings,
            **given,
        }
        name = given.get("rope_type", given.get("type", "default"))
        values["rope_type"] = self.family.rope_aliases.get(name, name)
        values[_TRAINED] = fields.get(_TRAINED) or values[_TRAINED]  # as Phi-3 states it
        rope = Fields(values, fields.file, f"{fields.pointer}/{key}")
        if not self.family.has_partial_rope:
            rope.require(partial_rotary_factor=(1, None))
        size = int(self.head_dim * (rope.get("partial_rotary_factor") or 1))
        if size % 2 or not 0 < size <= self.head_dim:
            raise rope.fail("partial_rotary_factor", f"an even part of {self.head_dim} values")
        return read_rope(rope, size, self.max_position_embeddings)

    @property
    def longest_context(self) -> int:
        lengths = (rope.longest for rope in self._rope.values())
        return min(lengths, default=self.max_position_embeddings)

    def rope_tables(self, positions: int) -> dict[Attention, tuple[Array, Array]]:
        """cos and sin, [positions, head size], for each kind of layer that uses them."""
        return {kind: rope.tables(positions, self.head_dim) for kind, rope in self._rope.items()}

    def blocks(self, layer: int) -> tuple[BlockNames, BlockNames]:
        """Attention, and the MLP."""
        attention = partial(BlockNames.of, layer, "self_attn", "input_layernorm", "q k v o")
        mlp, between = partial(BlockNames.of, layer, "mlp"), "post_attention_layernorm"
        if not self.family.has_post_norms:
            return attention(), mlp(between, "gate up down")
        before, after = "pre_feedforward_layernorm", "post_feedforward_layernorm"
        return attention(between), mlp(before, "gate up down", after)

    def open_weights(self, folder: Path, adapter: Path | None) -> Source:
        shapes = {TOKENS: (self.vocab_size, self.hidden_size), "norm.weight": (self.hidden_size,)}
        factors = {LM_HEAD.removesuffix(".weight"): self.logit_scale}
        for layer in self.layers:
            shapes |= {f"layers.{layer}.{n}": each for n, each in self._layer_shapes(layer).items()}
            factors |= {block.last: self._residual_scale for block in self.blocks(layer)}
        pairs = (len(rope.frequencies) for rope in self._rope.values())
        return LlamaWeights(
            folder,
            shapes,
            adapter,
            is_tied=self.is_tied,
            stored_as=self.family.stored_as,
            factors=factors,
            head_size=self.head_dim,
            turning_pairs=min(pairs, default=0),
        )

    def _layer_shapes(self, layer: int) -> dict[str, Shape]:
        hidden, inner = self.hidden_size, self.intermediate_size
        shapes: dict[str, Shape] = {
            "input_layernorm": (hidden,),
            "post_attention_layernorm": (hidden,),
            **self._mixer_shapes(layer),
            "mlp.gate_proj": (inner, hidden),
            "mlp.up_proj": (inner, hidden),
            "mlp.down_proj": (hidden, inner),
        }
        if self.family.has_post_norms:
            shapes |= {f"{when}_feedforward_layernorm": (hidden,) for when in ("pre", "post")}
        biased = [name for name in shapes if name.rpartition(".")[2] in self.biased]
        weights = {f"{name}.weight": shape for name, shape in shapes.items()}
        return weights | {f"{name}.bias": shapes[name][:1] for name in biased}

    def _mixer_shapes(self, layer: int) -> dict[str, Shape]:
        """Of the block through which a token sees earlier ones."""
        hidden, size = self.hidden_size, self.head_dim
        shapes: dict[str, Shape] = {
            "self_attn.q_proj": (self.heads * size, hidden),
            "self_attn.k_proj": (self.kv_heads * size, hidden),
            "self_attn.v_proj": (self.kv_heads * size, hidden),
            "self_attn.o_proj": (hidden, self.heads * size),
        }
        if self.family.has_qk_norm:
            shapes |= {"self_attn.q_norm": (size,), "self_attn.k_norm": (size,)}
        return shapes


def _text_settings(folder: Path) -> Fields:
    top = Fields(read_config(folder, *FAMILIES, *WITH_TOWERS), folder / "config.json")
    if top.get("quantization_config"):  # of all its kinds, only FP8 with one scale a matrix
        method = top.part("quantization_config")
        if method.get("quant_method") != "fp8" or method.get("weight_block_size", "blocks"):
            raise top.fail("quantization_config", "a checkpoint that is not quantized")
    if top.get("model_type") not in WITH_TOWERS:
        return top
    text = top.part("text_config")
    # The head is the whole model's, which ties it by its own setting and never caps it.
    head = {
        "tie_word_embeddings": top.get("tie_word_embeddings", True),
        "final_logit_softcapping": None,
    }
    text = replace(
        text, values={"model_type": WITH_TOWERS[top.get("model_type")]} | text.values | head
    )
    text.require(model_type=(*WITH_TOWERS.values(), "ministral3"))
    return text
