"""One unmasking step: a bidirectional Qwen3 over two sequences, then guidance between them.

Activations are [1, channels, 1, positions] and projections are 1x1 convolutions, the layout that
the Neural Engine prefers. The conditional sequence and the unconditional one lie end to end.

Attention is separate for the two, since the scores between them are never needed. Nothing follows
the argmax, since an int32 op there has made the Neural Engine's compiler reject the program.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from coreml_model_kit.checkpoint import Tensors
from coreml_model_kit.converter import (
    Function,
    Input,
    Recipe,
    State,
    Tensor,
    concat,
    constant,
    layers,
    op,
    scope,
    to_fp16,
)
from coreml_model_kit.errors import CheckpointError
from mlprogram.types import Array
from omnivoice_coreml import contract
from omnivoice_coreml.contract import AUDIO_MASK, INPUT_IDS, SCORES, TOKENS, VALID, Bucket
from omnivoice_coreml.converter.checkpoint import Config


class Projection:
    """A 1x1 convolution. Its sums are `scale` times the model's, to keep them from overflow."""

    def __init__(self, recipe: Recipe, name: str, weight: Array) -> None:
        self.name = name.rpartition(".")[2]
        self.weight = recipe.store(name, weight[..., None, None])
        self.scale = 1.0

    def __call__(self, x: Tensor) -> Tensor:
        with scope(self.name):
            if self.scale == 1:
                return layers.project(x, self.weight)
            return layers.project(x * self.scale, self.weight) * (1 / self.scale)


class Attention:
    """Queries and keys share one projection, one norm and one rotation, which saves ops."""

    def __init__(self, config: Config, tensors: Tensors, recipe: Recipe, prefix: str) -> None:
        self.config = config
        width, size = config.hidden_size, config.head_dim
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        q = tensors.read(f"{prefix}.q_proj.weight", (heads * size, width))
        k = tensors.read(f"{prefix}.k_proj.weight", (kv_heads * size, width))
        o = tensors.read(f"{prefix}.o_proj.weight", (width, heads * size))
        # Reordered so that query head h reads KV head h % kv_heads: a concat then repeats those.
        q = q.reshape(kv_heads, -1, size, width).swapaxes(0, 1).reshape(q.shape)
        o = o.reshape(width, kv_heads, -1, size).swapaxes(1, 2).reshape(o.shape)
        self.qk_proj = Projection(recipe, f"{prefix}.qk_proj", np.concatenate([q, k]))
        self.v_proj = _projection(tensors, recipe, f"{prefix}.v_proj", kv_heads * size, width)
        self.o_proj = Projection(recipe, f"{prefix}.o_proj", o)

        # Scaling the queries here, not the scores later, keeps their product far from overflow.
        q_norm = tensors.read(f"{prefix}.q_norm.weight", (size,)) * size**-0.5
        k_norm = tensors.read(f"{prefix}.k_norm.weight", (size,))
        norms = np.stack([q_norm] * heads + [k_norm] * kv_heads)
        self.qk_norm = to_fp16(norms[None, :, :, None], f"{prefix}.q_norm, k_norm")

    def __call__(self, x: Tensor, cos: Tensor, sin: Tensor, masks: Sequence[Tensor]) -> Tensor:
        config, length = self.config, x.shape[-1]
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        qk = self.qk_proj(x).reshape(1, heads + kv_heads, config.head_dim, length)
        qk = layers.rms_norm(qk, self.qk_norm, config.rms_norm_eps, axis=2)
        q, k = _split(layers.rope(qk, cos, sin, axis=2), [heads, kv_heads], axis=1)
        v = self.v_proj(x).reshape(1, kv_heads, config.head_dim, length)
        k, v = (concat([each] * (heads // kv_heads), axis=1) for each in (k, v))
        mixed = block_diagonal_attention(q, k, v, masks)
        return self.o_proj(mixed.reshape(1, heads * config.head_dim, 1, length))


def block_diagonal_attention(q: Tensor, k: Tensor, v: Tensor, masks: Sequence[Tensor]) -> Tensor:
    """q, k, v: [1, heads, size, positions]; a mask [1, 1, keys, 1] for each run of positions.

    A run sees all of itself and nothing else, so the scores between runs are never computed.
    """
    lengths = [mask.shape[2] for mask in masks]
    runs = zip(*(_split(each, lengths, axis=3) for each in (q, k, v)), masks, strict=True)
    mixed = []
    for queries, keys, values, mask in runs:
        scores = op("matmul", x=keys, y=queries, transpose_x=True)  # [1, heads, keys, queries]
        mixed.append(values @ op("softmax", x=scores + mask, axis=2))
    return concat(mixed, axis=3)


class MLP:
    def __init__(self, config: Config, tensors: Tensors, recipe: Recipe, prefix: str) -> None:
        width, inner = config.hidden_size, config.intermediate_size
        self.gate_proj = _projection(tensors, recipe, f"{prefix}.gate_proj", inner, width)
        self.up_proj = _projection(tensors, recipe, f"{prefix}.up_proj", inner, width)
        self.down_proj = _projection(tensors, recipe, f"{prefix}.down_proj", width, inner)

    def __call__(self, x: Tensor) -> Tensor:
        return self.down_proj(op("silu", x=self.gate_proj(x)) * self.up_proj(x))


class Norm:
    """The residual reaches 1.3e4, so this is the RMSNorm that first divides by max|x|."""

    def __init__(self, config: Config, tensors: Tensors, name: str) -> None:
        weight = tensors.read(f"{name}.weight", (config.hidden_size,))
        self.weight = to_fp16(weight.reshape(1, -1, 1, 1), name)
        self.eps = config.rms_norm_eps

    def __call__(self, x: Tensor) -> Tensor:
        return layers.rms_norm(x, self.weight, self.eps, axis=1)


class Layer:
    def __init__(self, config: Config, tensors: Tensors, recipe: Recipe, prefix: str) -> None:
        self.input_layernorm = Norm(config, tensors, f"{prefix}.input_layernorm")
        self.self_attn = Attention(config, tensors, recipe, f"{prefix}.self_attn")
        self.post_attention_layernorm = Norm(config, tensors, f"{prefix}.post_attention_layernorm")
        self.mlp = MLP(config, tensors, recipe, f"{prefix}.mlp")
        self.projections = [self.self_attn.qk_proj, self.self_attn.v_proj, self.self_attn.o_proj]
        self.projections += [self.mlp.gate_proj, self.mlp.up_proj, self.mlp.down_proj]

    def __call__(self, x: Tensor, cos: Tensor, sin: Tensor, masks: Sequence[Tensor]) -> Tensor:
        with scope("self_attn"):
            x = x + self.self_attn(self.input_layernorm(x), cos, sin, masks)
        with scope("mlp"):
            return x + self.mlp(self.post_attention_layernorm(x))


class Step:
    """The model's weights, from which each bucket's function is written.

    The `recipe` is for the layers. The tables and the heads stay in fp16: the CPU reads only some
    rows of the former, and the latter are small.
    """

    def __init__(self, config: Config, tensors: Tensors, recipe: Recipe) -> None:
        self.config = config
        width, codebooks = config.hidden_size, config.num_audio_codebook
        audio_rows = codebooks * config.audio_vocab_size
        self.embed_tokens = _matrix(tensors, "llm.embed_tokens", config.vocab_size, width)
        self.audio_embeddings = _matrix(tensors, "audio_embeddings", audio_rows, width)
        self.offsets = np.arange(0, audio_rows, config.audio_vocab_size)
        if not np.array_equal(tensors.read("codebook_layer_offsets", (codebooks,)), self.offsets):
            raise CheckpointError(
                f"{tensors.folder}: expected codebook_layer_offsets {self.offsets.tolist()}."
            )
        self.layers = [
            Layer(config, tensors, recipe, f"llm.layers.{i}")
            for i in range(config.num_hidden_layers)
        ]
        self.norm = Norm(config, tensors, "llm.norm")
        self.audio_heads = _matrix(tensors, "audio_heads", audio_rows, width)[..., None, None]
        tensors.check_all_used()

    def function(self, bucket: Bucket) -> Function:
        def forward(inputs: Mapping[str, Tensor], _: Mapping[str, State]) -> dict[str, Tensor]:
            with scope("embed"):
                x = self._embed(inputs[INPUT_IDS], inputs[AUDIO_MASK])
                cos, sin, masks = self.positions(inputs[VALID], bucket)
            for index, layer in enumerate(self.layers):
                with scope(f"layers_{index}"):
                    x = layer(x, cos, sin, masks)
            with scope("audio_heads"):
                tokens, scores = best_codes(self._guided_logits(x, bucket))
            return {TOKENS: tokens, SCORES: scores}

        inputs = {
            INPUT_IDS: Input("int32", (1, self.config.num_audio_codebook, bucket.length)),
            AUDIO_MASK: Input("fp16", (1, bucket.length)),
            VALID: Input("fp16", (1, bucket.length)),
        }
        return Function(inputs=inputs, forward=forward)

    def positions(self, valid: Tensor, bucket: Bucket) -> tuple[Tensor, Tensor, list[Tensor]]:
        """What every layer takes beside its input: cos, sin, and a mask for each sequence."""
        cos, sin = self._rotary(bucket.length)
        padding = (1 - valid.reshape(1, 1, -1, 1)) * layers.MASKED
        return cos, sin, _split(padding, [bucket.cond, bucket.target], axis=2)

    def _embed(self, ids: Tensor, audio_mask: Tensor) -> Tensor:
        """ids: [1, codebooks, positions], audio_mask: [1, positions] -> [1, width, 1, positions].

        Both tables are read everywhere, so text ids are clamped into the audio table's range.
        """
        text = layers.embedding(self.embed_tokens, ids[:, :1])  # [1, 1, positions, width]
        rows = ids.minimum(self.config.mask_id) + self.offsets.reshape(1, -1, 1)
        audio = layers.embedding(self.audio_embeddings, rows).sum(1)
        is_audio = audio_mask.reshape(1, 1, -1, 1)
        return (audio * is_audio + text * (1 - is_audio)).transpose(0, 3, 1, 2)

    def _rotary(self, length: int) -> tuple[Tensor, Tensor]:
        """Each [1, 1, size, positions]. Only distances matter, so one count serves both runs."""
        frequencies = layers.rope_frequencies(self.config.head_dim, self.config.rope_theta)
        tables = layers.rope_tables(frequencies, length)
        cos, sin = (constant(table.T[None, None].astype(np.float16, order="C")) for table in tables)
        return cos, sin

    def _guided_logits(self, x: Tensor, bucket: Bucket) -> Tensor:
        """[1, width, 1, positions] -> [1, codebooks, audio vocabulary, target].

        The heads are linear and a softmax ignores offsets. So guiding the hidden states equals
        guiding the log-probabilities, and the heads run once instead of twice.
        """
        x = self.norm(x)  # first: on older chips, slicing the last axis overflows above 4094
        conditional = x[..., bucket.cond - bucket.target : bucket.cond]
        guided = conditional + (conditional - x[..., bucket.cond :]) * contract.GUIDANCE_SCALE
        logits = layers.project(guided, self.audio_heads)
        return logits.reshape(1, -1, self.config.audio_vocab_size, bucket.target)


def best_codes(logits: Tensor) -> tuple[Tensor, Tensor]:
    """[1, codebooks, values, frames] -> the best code and its log-probability, without `values`.

    The last value is the mask: it has its share of the probability, but is never chosen. The
    log-softmax is spelled out, since log(softmax(x)) gives -45440 below about -17.
    """
    shifted = logits - logits.max(2)
    total = op("exp", x=shifted).sum(2, keepdims=False)
    codes = shifted[:, :, :-1]
    scores = codes.max(2, keepdims=False) - op("log", x=total, epsilon=total.like(2.0**-24))
    return op("reduce_argmax", x=codes, axis=2, keep_dims=False), scores


def _matrix(tensors: Tensors, name: str, rows: int, columns: int) -> Array:
    return to_fp16(tensors.read(f"{name}.weight", (rows, columns)), name)


def _projection(
    tensors: Tensors, recipe: Recipe, name: str, outputs: int, inputs: int
) -> Projection:
    return Projection(recipe, name, tensors.read(f"{name}.weight", (outputs, inputs)))


def _split(x: Tensor, sizes: Sequence[int], axis: int) -> list[Tensor]:
    return op("split", x=x, split_sizes=sizes, axis=axis)
