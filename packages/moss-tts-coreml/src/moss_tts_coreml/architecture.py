"""The two networks' sizes, from upstream's configs, and the tensors that those sizes call for."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from coreml_model_kit.checkpoint import Fields
from coreml_model_kit.errors import CheckpointError
from mlprogram.types import Shape
from moss_tts_coreml.contract import KEY_CACHE, VALUE_CACHE, Token

SPEECH_TYPE = "moss_tts_nano"
CODEC_TYPE = "moss-audio-tokenizer"
CODEC_NORM_EPSILON = 1e-5

GAIN = "parametrizations.weight.original0"
DIRECTION = "parametrizations.weight.original1"


@dataclass(frozen=True, kw_only=True)
class SpeechConfig:
    n_embd: int
    n_head: int
    n_inner: int
    n_layer: int
    local_transformer_layers: int
    vocab_size: int
    n_vq: int
    codebook_size: int
    layer_norm_epsilon: float
    rope_base: float

    @classmethod
    def parse(cls, values: Mapping[str, Any], where: object) -> "SpeechConfig":
        top = Fields(values, where)
        gpt2, codebook_size = top.part("gpt2_config"), top.size("audio_pad_token_id")
        top.require(
            audio_codebook_sizes=[codebook_size] * top.size("n_vq"),
            **{f"{token.name.lower()}_token_id": token.value for token in Token},
        )
        gpt2.require(
            activation_function="gelu_new",
            position_embedding_type="rope",
            scale_attn_weights=True,
            scale_attn_by_inverse_layer_idx=False,
        )
        width = gpt2.size("n_embd")
        return gpt2.fill(
            cls,
            n_head=_heads(gpt2, "n_head", width),
            n_inner=gpt2.size("n_inner") if gpt2.get("n_inner") else 4 * width,
            local_transformer_layers=top.size("local_transformer_layers"),
            n_vq=top.size("n_vq"),
            codebook_size=codebook_size,
        )

    @property
    def depths(self) -> dict[str, int]:
        """The global and the local stack, by their tensors' prefix."""
        return {"transformer": self.n_layer, "local_transformer": self.local_transformer_layers}

    @property
    def tied_heads(self) -> dict[str, str]:
        """Each head, and the table that it equals."""
        return {"text_lm_head.weight": "transformer.wte.weight"} | {
            f"audio_lm_heads.{c}.weight": f"audio_embeddings.{c}.weight" for c in range(self.n_vq)
        }

    def tensor_shapes(self) -> dict[str, Shape]:
        """Without the tied heads. Unlike GPT-2's own, a projection is stored [out, in]."""
        width, inner = self.n_embd, self.n_inner
        block = {
            "ln_1": (width,),
            "attn.c_attn": (3 * width, width),
            "attn.c_proj": (width, width),
            "ln_2": (width,),
            "mlp.fc_in": (inner, width),
            "mlp.fc_out": (width, inner),
        }
        layers: dict[str, Shape] = {}
        for stack, depth in self.depths.items():
            layers |= {f"{stack}.h.{i}.{name}": block[name] for i in range(depth) for name in block}
            layers[f"{stack}.ln_f"] = (width,)
        return {
            "transformer.wte.weight": (self.vocab_size, width),
            **{
                f"audio_embeddings.{c}.weight": (self.codebook_size, width)
                for c in range(self.n_vq)
            },
            **{f"{name}.weight": shape for name, shape in layers.items()},
            **{f"{name}.bias": shape[:1] for name, shape in layers.items()},
        }


@dataclass(frozen=True, kw_only=True)
class Patch:
    """Merges `size` tokens into one in the encoder, and splits one into `size` in the decoder."""

    size: int


@dataclass(frozen=True, kw_only=True)
class Stage:
    """A transformer that gets `tokens` a frame. Each sees `window` tokens, itself included."""

    name: str
    input_dimension: int
    output_dimension: int
    d_model: int
    num_heads: int
    num_layers: int
    dim_feedforward: int
    max_period: float
    tokens: int
    window: int

    @property
    def slots(self) -> int:
        """Of its cache, in whole frames: this one, and enough for its first token's window."""
        return self.tokens * (1 + math.ceil((self.window - 1) / self.tokens))

    @property
    def states(self) -> tuple[str, str]:
        index = self.name.rpartition(".")[2]
        return f"{KEY_CACHE}_{index}", f"{VALUE_CACHE}_{index}"

    def tensor_shapes(self) -> dict[str, Shape]:
        width, inner = self.d_model, self.dim_feedforward
        vectors = ("norm1.weight", "norm1.bias", "norm2.weight", "norm2.bias")
        layer = {
            **dict.fromkeys((*vectors, "layer_scale_1.scale", "layer_scale_2.scale"), (width,)),
            "self_attn.in_proj.weight": (3 * width, width),
            "self_attn.out_proj.weight": (width, width),
            "ffn.0.weight": (inner, width),
            "ffn.2.weight": (width, inner),
        }
        return {
            f"{self.name}.input_proj.weight": (width, self.input_dimension),
            f"{self.name}.output_proj.weight": (self.output_dimension, width),
            **{
                f"{self.name}.transformer.layers.{i}.{name}": shape
                for i in range(self.num_layers)
                for name, shape in layer.items()
            },
        }


@dataclass(frozen=True, kw_only=True)
class CodecConfig:
    sample_rate: int
    channels: int
    samples_per_frame: int
    encoder: tuple[Patch | Stage, ...]
    decoder: tuple[Patch | Stage, ...]
    input_dim: int
    output_dim: int
    rvq_dim: int
    num_quantizers: int
    codebook_size: int
    codebook_dim: int

    @classmethod
    def parse(cls, values: Mapping[str, Any], where: object) -> "CodecConfig":
        top = Fields(values, where)
        top.require(enable_channel_interleave=True, quantizer_type="rlfq")
        return top.part("quantizer_kwargs").fill(
            cls,
            sample_rate=top.size("sampling_rate"),
            channels=top.size("number_channels"),
            samples_per_frame=top.size("downsample_rate"),
            encoder=tuple(_modules(top, "encoder")),
            decoder=tuple(_modules(top, "decoder")),
        )

    @property
    def stages(self) -> list[Stage]:
        return [module for module in self.encoder + self.decoder if isinstance(module, Stage)]

    def projections(self) -> dict[str, tuple[int, int]]:
        """The quantizer's weight-normalised 1x1 convolutions, each with [out, in]."""
        shapes = {
            "quantizer.input_proj": (self.rvq_dim, self.input_dim),
            "quantizer.output_proj": (self.output_dim, self.rvq_dim),
        }
        for c in range(self.num_quantizers):
            shapes[f"quantizer.quantizers.{c}.in_proj"] = (self.codebook_dim, self.rvq_dim)
            shapes[f"quantizer.quantizers.{c}.out_proj"] = (self.rvq_dim, self.codebook_dim)
        return shapes

    def tensor_shapes(self) -> dict[str, Shape]:
        shapes = {name: s for stage in self.stages for name, s in stage.tensor_shapes().items()}
        for name, (rows, columns) in self.projections().items():
            shapes[f"{name}.{GAIN}"] = (rows, 1, 1)
            shapes[f"{name}.{DIRECTION}"] = (rows, columns, 1)
            shapes[f"{name}.bias"] = (rows,)
        codebook = (self.codebook_size, self.codebook_dim)
        for c in range(self.num_quantizers):
            shapes[f"quantizer.quantizers.{c}.codebook.weight"] = codebook
        return shapes


def _modules(top: Fields, side: str) -> Iterator[Patch | Stage]:
    listed = top.part(f"{side}_kwargs", list)
    modules = [listed.part(index) for index in range(len(listed.values))]
    patches = [
        module.size("patch_size") if module.get("module_type") == "PatchedPretransform" else None
        for module in modules
    ]
    values = top.size("downsample_rate") * top.size("number_channels")
    if math.prod(filter(None, patches)) != values:
        where = f"{listed.file}#{listed.pointer}"
        raise CheckpointError(f"{where}: expected patch sizes whose product is {values}.")

    frame_rate = top.size("sampling_rate") / top.size("downsample_rate")
    for index, (module, patch) in enumerate(zip(modules, patches, strict=True)):
        if patch:
            yield Patch(size=patch)
            continue
        module.require(
            module_type="Transformer",
            causal=True,
            gating="none",
            norm="layer_norm",
            positional_embedding="rope",
        )
        # The patches between a stage and the quantizer set its rate.
        tokens = math.prod(filter(None, patches[index:] if side == "encoder" else patches[:index]))
        heads = _heads(module, "num_heads", module.size("d_model"))
        window = round(tokens * frame_rate * module.number("context_duration"))
        name = f"{side}.{index}"
        yield module.fill(Stage, name=name, num_heads=heads, tokens=tokens, window=window)


def _heads(fields: Fields, key: str, width: int) -> int:
    """Rotary positions turn a head's values in pairs."""
    if width % (2 * fields.size(key)):
        raise fields.fail(key, f"a count that divides {width} into heads of even size")
    return fields.size(key)
