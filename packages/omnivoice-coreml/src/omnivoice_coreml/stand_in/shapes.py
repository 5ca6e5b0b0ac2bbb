"""The name and shape of every tensor in a checkpoint, from its configs."""

from collections.abc import Mapping
from typing import Any

from mlprogram.types import Shape

Config = Mapping[str, Any]

_HUBERT_KERNELS = (10, 3, 3, 3, 3, 2, 2)


class _Shapes(dict[str, Shape]):
    def layer(self, name: str, *shape: int, bias: bool = True) -> None:
        self[f"{name}.weight"] = shape
        if bias:
            self[f"{name}.bias"] = shape[:1]

    def snake(self, name: str, channels: int) -> None:
        self[f"{name}.alpha"] = (1, channels, 1)

    def residual_units(self, block: str, channels: int) -> None:
        for unit in (1, 2, 3):
            for number, kernel in ((1, 7), (2, 1)):
                self.snake(f"{block}.res_unit{unit}.snake{number}", channels)
                self.layer(f"{block}.res_unit{unit}.conv{number}", channels, channels, kernel)


def model_shapes(config: Config) -> dict[str, Shape]:
    """All but `codebook_layer_offsets`, which holds integers."""
    llm = config["llm_config"]
    width, inner, size = llm["hidden_size"], llm["intermediate_size"], llm["head_dim"]
    queries, keys = size * llm["num_attention_heads"], size * llm["num_key_value_heads"]
    audio_rows = config["num_audio_codebook"] * config["audio_vocab_size"]
    layer = {
        "self_attn.q_proj": (queries, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, queries),
        "self_attn.q_norm": (size,),
        "self_attn.k_norm": (size,),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
    }
    return {
        "llm.embed_tokens.weight": (llm["vocab_size"], width),
        **{
            f"llm.layers.{index}.{name}.weight": shape
            for index in range(llm["num_hidden_layers"])
            for name, shape in layer.items()
        },
        "llm.norm.weight": (width,),
        "audio_embeddings.weight": (audio_rows, width),
        "audio_heads.weight": (audio_rows, width),
    }


def codec_shapes(config: Config, codebooks: int) -> dict[str, Shape]:
    dac, hubert = config["acoustic_model_config"], config["semantic_model_config"]
    acoustic, semantic = dac["hidden_size"], hubert["hidden_size"]
    width, codes, size = acoustic + semantic, config["codebook_size"], config["codebook_dim"]
    shapes = _Shapes()
    _add_acoustic_encoder(shapes, dac)
    _add_acoustic_decoder(shapes, dac)
    _add_semantic_coders(shapes, semantic)
    _add_hubert(shapes, hubert)
    for name, outputs in (("fc", width), ("fc1", semantic), ("fc2", acoustic)):
        shapes.layer(name, outputs, width)
    for index in range(codebooks):
        prefix = f"quantizer.quantizers.{index}"
        shapes[f"{prefix}.codebook.inited"] = (1,)
        shapes[f"{prefix}.codebook.cluster_size"] = (codes,)
        shapes[f"{prefix}.codebook.embed"] = shapes[f"{prefix}.codebook.embed_avg"] = (codes, size)
        shapes.layer(f"{prefix}.project_in", size, width)
        shapes.layer(f"{prefix}.project_out", width, size)
    return shapes


def _add_acoustic_encoder(shapes: _Shapes, dac: Config) -> None:
    channels = dac["encoder_hidden_size"]
    shapes.layer("acoustic_encoder.conv1", channels, 1, 7)
    for index, stride in enumerate(dac["downsampling_ratios"]):
        block = f"acoustic_encoder.block.{index}"
        shapes.residual_units(block, channels)
        shapes.snake(f"{block}.snake1", channels)
        shapes.layer(f"{block}.conv1", 2 * channels, channels, 2 * stride)
        channels *= 2
    shapes.snake("acoustic_encoder.snake1", channels)
    shapes.layer("acoustic_encoder.conv2", dac["hidden_size"], channels, 3)


def _add_acoustic_decoder(shapes: _Shapes, dac: Config) -> None:
    channels = dac["decoder_hidden_size"]
    shapes.layer("acoustic_decoder.conv1", channels, dac["hidden_size"], 7)
    for index, stride in enumerate(dac["upsampling_ratios"]):
        block = f"acoustic_decoder.block.{index}"
        shapes.snake(f"{block}.snake1", channels)
        shapes[f"{block}.conv_t1.weight"] = (channels, channels // 2, 2 * stride)
        channels //= 2
        shapes[f"{block}.conv_t1.bias"] = (channels,)
        shapes.residual_units(block, channels)
    shapes.snake("acoustic_decoder.snake1", channels)
    shapes.layer("acoustic_decoder.conv2", 1, channels, 7)


def _add_semantic_coders(shapes: _Shapes, width: int) -> None:
    for name in ("encoder_semantic.conv", "decoder_semantic.conv1", "decoder_semantic.conv2"):
        shapes.layer(name, width, width, 3, bias=False)
    for side in ("encoder", "decoder"):
        for block in (f"{side}_semantic.conv_blocks.{index}" for index in (0, 1)):
            shapes.layer(f"{block}.conv", width, width, 3)
            for unit in (0, 1):
                shapes.layer(f"{block}.res_units.{unit}.conv1", width, width, 3, bias=False)
                shapes.layer(f"{block}.res_units.{unit}.conv2", width, width, 1, bias=False)


def _add_hubert(shapes: _Shapes, hubert: Config) -> None:
    width, inner, channels = hubert["hidden_size"], hubert["intermediate_size"], hubert["conv_dim"]
    convs = "semantic_model.feature_extractor.conv_layers"
    for index, shape in enumerate(zip(channels, [1, *channels], _HUBERT_KERNELS, strict=False)):
        shapes.layer(f"{convs}.{index}.conv", *shape, bias=False)
    shapes.layer(f"{convs}.0.layer_norm", channels[0])
    shapes.layer("semantic_model.feature_projection.layer_norm", channels[-1])
    shapes.layer("semantic_model.feature_projection.projection", width, channels[-1])

    positions = "semantic_model.encoder.pos_conv_embed.conv"
    kernel = hubert["num_conv_pos_embeddings"]
    group = width // hubert["num_conv_pos_embedding_groups"]
    shapes[f"{positions}.bias"] = (width,)
    shapes[f"{positions}.parametrizations.weight.original0"] = (1, 1, kernel)
    shapes[f"{positions}.parametrizations.weight.original1"] = (width, group, kernel)
    shapes.layer("semantic_model.encoder.layer_norm", width)
    for index in range(hubert["num_hidden_layers"]):
        layer = f"semantic_model.encoder.layers.{index}"
        for name in ("q", "k", "v", "out"):
            shapes.layer(f"{layer}.attention.{name}_proj", width, width)
        shapes.layer(f"{layer}.layer_norm", width)
        shapes.layer(f"{layer}.feed_forward.intermediate_dense", inner, width)
        shapes.layer(f"{layer}.feed_forward.output_dense", width, inner)
        shapes.layer(f"{layer}.final_layer_norm", width)
