"""Ops that move blocks of pixels between an image's space and its channels or its batch."""

from mlprogram.ops.registry import Ints, op
from mlprogram.ops.shaping import pad
from mlprogram.ops.slicing import crop
from mlprogram.types import Array


@op
def depth_to_space(x: Array, block_size: int) -> Array:
    batch, _, height, width = x.shape
    y = x.reshape(batch, block_size, block_size, -1, height, width).transpose(0, 3, 4, 1, 5, 2)
    return y.reshape(batch, -1, height * block_size, width * block_size)


@op
def pixel_shuffle(x: Array, upscale_factor: int) -> Array:
    batch, _, height, width = x.shape
    y = x.reshape(batch, -1, upscale_factor, upscale_factor, height, width)
    y = y.transpose(0, 1, 4, 2, 5, 3)
    return y.reshape(batch, -1, height * upscale_factor, width * upscale_factor)


@op
def batch_to_space(x: Array, block_shape: Ints, crops: Ints) -> Array:
    _, channels, height, width = x.shape
    y = x.reshape(*block_shape, -1, channels, height, width).transpose(2, 3, 4, 0, 5, 1)
    y = y.reshape(-1, channels, height * block_shape[0], width * block_shape[1])
    return crop(y, crops[:2], crops[2:])


@op
def space_to_depth(x: Array, block_size: int) -> Array:
    y = _in_blocks(x, block_size, block_size).transpose(0, 3, 5, 1, 2, 4)
    return y.reshape(len(x), -1, *y.shape[-2:])


@op
def pixel_unshuffle(x: Array, downscale_factor: int) -> Array:
    y = _in_blocks(x, downscale_factor, downscale_factor).transpose(0, 1, 3, 5, 2, 4)
    return y.reshape(len(x), -1, *y.shape[-2:])


@op
def space_to_batch(x: Array, block_shape: Ints, paddings: Ints) -> Array:
    y = _in_blocks(pad(x, paddings), *block_shape).transpose(3, 5, 0, 1, 2, 4)
    return y.reshape(-1, *y.shape[-3:])


def _in_blocks(x: Array, tall: int, wide: int) -> Array:
    """[batch, channels, height, width] as [batch, channels, rows, tall, columns, wide]."""
    batch, channels, height, width = x.shape
    return x.reshape(batch, channels, height // tall, tall, width // wide, wide)
