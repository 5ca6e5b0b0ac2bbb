"""A GPT-2 checkpoint's sizes and weights, under the checkpoint's own names."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from coreml_model_kit.checkpoint import Fields, Tensors, read_config
from coreml_model_kit.converter import to_fp16
from coreml_model_kit.errors import CheckpointError
from mlprogram.types import Array, Shape


@dataclass(frozen=True)
class Config:
    n_layer: int
    n_head: int
    n_embd: int
    n_inner: int
    n_positions: int
    vocab_size: int
    layer_norm_epsilon: float

    @classmethod
    def read(cls, folder: Path) -> "Config":
        fields = Fields(read_config(folder, "gpt2"), folder / "config.json")
        fields.require(
            activation_function=("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
            scale_attn_weights=True,
            scale_attn_by_inverse_layer_idx=False,
            add_cross_attention=False,
            tie_word_embeddings=True,
        )
        width = fields.size("n_embd")
        return fields.fill(
            cls,
            n_head=fields.divisor("n_head", of=width),
            n_inner=fields.size("n_inner") if fields.get("n_inner") else 4 * width,
            layer_norm_epsilon=fields.number("layer_norm_epsilon", 1e-5),
        )

    @property
    def head_size(self) -> int:
        return self.n_embd // self.n_head

    def tensor_shapes(self) -> dict[str, Shape]:
        """As stored: a projection is [in, out]."""
        width, inner = self.n_embd, self.n_inner
        block = {
            "ln_1": (width,),
            "attn.c_attn": (width, 3 * width),
            "attn.c_proj": (width, width),
            "ln_2": (width,),
            "mlp.c_fc": (width, inner),
            "mlp.c_proj": (inner, width),
        }
        layers = {
            f"h.{i}.{name}": shape for i in range(self.n_layer) for name, shape in block.items()
        }
        layers["ln_f"] = (width,)
        return {
            "wte.weight": (self.vocab_size, width),
            "wpe.weight": (self.n_positions, width),
            **{f"{name}.weight": shape for name, shape in layers.items()},
            **{f"{name}.bias": shape[-1:] for name, shape in layers.items()},
        }


def read_weights(folder: Path, config: Config, context: int) -> dict[str, Array]:
    """Every weight in fp16, with projections turned to [out, in]."""
    tensors = Tensors(folder)
    prefix = "" if "wte.weight" in tensors else "transformer."  # OpenAI's own files have none
    weights = {}
    for name, shape in config.tensor_shapes().items():
        array = tensors.read(prefix + name, shape, slice(context) if name == "wpe.weight" else None)
        weights[name] = to_fp16(array.T if name.startswith("h.") else array, name)

    if "lm_head.weight" in tensors:
        head = tensors.read("lm_head.weight", (config.vocab_size, config.n_embd))
        if not np.array_equal(to_fp16(head, "lm_head.weight"), weights["wte.weight"]):
            raise CheckpointError(f"{folder}: expected lm_head.weight to equal the embedding.")
    tensors.skip("*.attn.bias", "*.attn.masked_bias")  # stored masks, in older files
    tensors.check_all_used()
    return weights
