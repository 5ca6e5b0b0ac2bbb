"""Resizing and resampling of images."""

import itertools

import numpy as np

from mlprogram.dtypes import along
from mlprogram.ops.registry import Context, Ints, op
from mlprogram.types import Array


@op
def resize(
    x: Array,
    shape: Ints,
    resized_dims: int,
    interpolation_mode: str = "LINEAR",
    sampling_mode: str = "DEFAULT",
) -> Array:
    for axis in range(-resized_dims, 0):
        old, new = x.shape[axis], shape[axis] or x.shape[axis]
        if interpolation_mode == "LINEAR":
            x = _interpolate(x, _grid(0, old - 1, new, sampling_mode), axis)
        else:
            mode = "UNALIGN_CORNERS" if sampling_mode == "DEFAULT" else sampling_mode
            x = x.take(_nearest(_grid(0, old - 1, new, mode)), axis, mode="clip")
    return x


@op
def resize_bilinear(
    x: Array,
    target_size_height: int = 1,
    target_size_width: int = 1,
    sampling_mode: str = "DEFAULT",
) -> Array:
    return resize(x, (target_size_height, target_size_width), 2, "LINEAR", sampling_mode)


@op
def resize_nearest_neighbor(x: Array, target_size_height: int, target_size_width: int) -> Array:
    return resize(x, (target_size_height, target_size_width), 2, "NEAREST_NEIGHBOR")


@op
def upsample_bilinear(
    context: Context,
    x: Array,
    scale_factor_height: float = 1,
    scale_factor_width: float = 1,
    align_corners: bool = True,
    half_pixel_centers: bool = True,
) -> Array:
    unaligned = "UNALIGN_CORNERS" if half_pixel_centers else "DEFAULT"
    sizes = _scaled(context, x, scale_factor_height, scale_factor_width)
    return resize(x, sizes, 2, "LINEAR", "STRICT_ALIGN_CORNERS" if align_corners else unaligned)


@op
def upsample_nearest_neighbor(
    context: Context, x: Array, scale_factor_height: float = 1, scale_factor_width: float = 1
) -> Array:
    for axis, new in enumerate(_scaled(context, x, scale_factor_height, scale_factor_width), -2):
        x = x.take(np.arange(new) * x.shape[axis] // new, axis)
    return x


@op
def crop_resize(
    x: Array,
    roi: Array | None = None,
    boxes: Array | None = None,
    box_indices: Array | None = None,
    target_height: int = 1,
    target_width: int = 1,
    normalized_coordinates: bool = False,
    spatial_scale: float = 1.0,
    box_coordinate_mode: str = "CORNERS_HEIGHT_FIRST",
    sampling_mode: str = "DEFAULT",
    pad_value: float = 0.0,
) -> Array:
    """x: [batch, channels, height, width], boxes: [n, 4].

    Before iOS 17 the boxes are `roi`, [n, 1, 4, 1, 1]. Each applies to the whole batch, unless a
    fifth number in front picks one image.
    """
    if roi is not None:
        boxes = roi.reshape(len(roi), -1)
        images = [x[[int(box[0])]] if len(box) == 5 else x for box in boxes]
    elif boxes is not None:
        images = [x[int(i)] for i in (range(len(boxes)) if box_indices is None else box_indices)]
    else:
        raise ValueError("it has no boxes")

    corners = boxes[:, -4:].reshape(-1, 2, 2) * np.float64(spatial_scale)  # [n, corner, axis]
    if box_coordinate_mode.endswith("WIDTH_FIRST"):
        corners = corners[..., ::-1]
    if box_coordinate_mode.startswith("CENTER_SIZE"):
        corners = corners[:, :1] + corners[:, 1:] * np.array([[-0.5], [0.5]])
    if normalized_coordinates:
        corners = corners * (np.array(x.shape[-2:]) - 1)

    crops = []
    for image, (starts, ends) in zip(images, corners, strict=True):
        for axis, count in ((-2, target_height), (-1, target_width)):
            points = _grid(starts[axis], ends[axis], count, sampling_mode)
            inside = (points >= 0) & (points <= x.shape[axis] - 1)
            image = _interpolate(image, points, axis)
            image = np.where(along(axis, inside, image), image, pad_value)
        crops.append(image)
    return np.stack(crops)


@op
def resample(
    x: Array,
    coordinates: Array,
    sampling_mode: str,
    padding_mode: str,
    padding_value: float,
    coordinates_mode: str,
    align_corners: bool,
) -> Array:
    """x: [batch, channels, height, width], coordinates: [batch, height, width, (x, y)]."""
    sizes = np.array(x.shape[:1:-1])
    points = coordinates.astype(np.float64)
    if coordinates_mode == "normalized_minus_one_to_one":
        points = (points + 1) / 2
    if coordinates_mode != "unnormalized":
        points = points * (sizes - 1) if align_corners else points * sizes - 0.5
    if padding_mode == "reflection" and not align_corners:
        padding_mode = "symmetric"  # the mirror stands at the edge that the coordinates count from

    def pixels(places: Array) -> Array:
        column, row = np.moveaxis(_folded(places, sizes, padding_mode), -1, 0)
        values = x[np.arange(len(x))[:, None, None], :, row, column]
        if padding_mode != "constant":
            return values
        inside = ((places >= 0) & (places < sizes)).all(-1, keepdims=True)
        return np.where(inside, values, padding_value)

    if sampling_mode == "nearest":
        return np.moveaxis(pixels(_nearest(points)), -1, 1)
    low = np.floor(points).astype(int)
    corners = (low + offset for offset in itertools.product((0, 1), repeat=2))
    y = sum(pixels(at) * (1 - np.abs(points - at)).prod(-1, keepdims=True) for at in corners)
    return np.moveaxis(np.asarray(y), -1, 1)


@op
def affine(
    x: Array,
    transform_matrix: Array,
    output_height: int,
    output_width: int,
    sampling_mode: str,
    padding_mode: str,
    padding_value: float,
    coordinates_mode: str,
    align_corners: bool,
) -> Array:
    """transform_matrix: [batch or 1, 6], which maps (x, y, 1) of the output into the input."""
    columns, rows = np.meshgrid(np.linspace(-1, 1, output_width), np.linspace(-1, 1, output_height))
    grid = np.stack([columns, rows, np.ones_like(rows)], -1)
    points = grid @ transform_matrix.reshape(-1, 1, 2, 3).swapaxes(-1, -2)
    return resample(
        x, points, sampling_mode, padding_mode, padding_value, coordinates_mode, align_corners
    )


def _scaled(context: Context, x: Array, *factors: float) -> Ints:
    """The new height and width. The declared ones settle how a fractional factor rounds."""
    declared = (context.op.outputs[0].type.shape or (None, None))[-2:]
    axes = zip(declared, x.shape[-2:], factors, strict=True)
    return tuple(known or int(np.float32(factor) * size) for known, size, factor in axes)


def _grid(start: float, end: float, count: int, mode: str) -> Array:
    """Where `count` samples of the pixels from `start` to `end` lie."""
    steps = np.arange(count)
    match mode:
        case "ALIGN_CORNERS" if count == 1:
            return np.array([(start + end) / 2])
        case "ALIGN_CORNERS" | "STRICT_ALIGN_CORNERS":
            return np.linspace(start, end, count)
        case "OFFSET_CORNERS":
            return start + (steps + 0.5) * max(1, end - start) / count
        case "DEFAULT":
            points = start + steps * (end - start + 1) / count
        case "UNALIGN_CORNERS":
            points = start + (steps + 0.5) * (end - start + 1) / count - 0.5
        case _:
            raise ValueError(f"unknown sampling_mode {mode!r}")
    return np.clip(points, min(start, end), max(start, end))


def _nearest(points: Array) -> Array:
    return np.floor(points + 0.5).astype(int)


def _interpolate(x: Array, points: Array, axis: int) -> Array:
    low = np.floor(points).astype(int)
    weights = along(axis, (points - low).astype(np.float32), x)
    below, above = x.take(low, axis, mode="clip"), x.take(low + 1, axis, mode="clip")
    return below * (1 - weights) + above * weights


def _folded(places: Array, sizes: Array, padding_mode: str) -> Array:
    """The pixel inside the image that stands for each place."""
    if padding_mode == "reflection":
        period = np.maximum(2 * sizes - 2, 1)
        return np.minimum(places % period, -places % period)
    if padding_mode == "symmetric":
        return np.minimum(places % (2 * sizes), (-1 - places) % (2 * sizes))
    return np.clip(places, 0, sizes - 1)
