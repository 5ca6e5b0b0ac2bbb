"""A checkpoint's tensors, read one at a time. Needs the `build` extra."""

import json
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import ml_dtypes  # which also teaches NumPy bfloat16
import numpy as np
from safetensors import SafetensorError, safe_open

from bundle_spec.strict_json import read_json
from coreml_model_kit.checkpoint.config import require_file
from coreml_model_kit.errors import CheckpointError
from mlprogram.types import Array, Shape


class Tensors:
    """The tensors in a folder: `<stem>.safetensors` or else a torch pickle, whole or in shards.

    It notes what is read, so that `check_all_used` can name a tensor that the converter missed.
    """

    def __init__(self, folder: Path, stem: str = "model") -> None:
        self.folder = folder
        self.shapes: dict[str, Shape] = {}
        self._files: dict[str, Path] = {}
        self._unpickled: dict[str, Any] = {}
        for path in _weight_files(folder, stem):
            if path.suffix == ".safetensors":
                with _open(path) as file:
                    shapes = {n: file.get_slice(n).get_shape() for n in file.keys()}  # noqa: SIM118
            else:
                self._unpickled |= (tensors := _unpickle(path))
                shapes = {name: tensor.shape for name, tensor in tensors.items()}
            self.shapes |= {name: tuple(shape) for name, shape in shapes.items()}
            self._files |= dict.fromkeys(shapes, path)
        self._unused = set(self.shapes)

    def __contains__(self, name: str) -> bool:
        return name in self.shapes

    def read(self, name: str, shape: Shape, rows: slice | None = None) -> Array:
        """A tensor of this shape, or some rows of it. Floats come as float32."""
        if name not in self.shapes:
            raise CheckpointError(f"{self.folder}: the checkpoint lacks the tensor {name}.")
        path = self._files[name]
        if self.shapes[name] != tuple(shape):
            raise CheckpointError(
                f"{path}: expected {name} of shape {list(shape)} by config.json, "
                f"found {list(self.shapes[name])}."
            )
        self._unused.discard(name)
        if name in self._unpickled:
            tensor = self._unpickled[name].detach()[... if rows is None else rows]
            array = (tensor.float() if tensor.is_floating_point() else tensor).numpy()
        else:
            # Opened anew each time: pages of an open file would count as this process's memory.
            with _open(path) as file:
                if file.get_slice(name).get_dtype() == "F8_E4M3":
                    array = self._read_fp8(name, rows)
                else:
                    array = file.get_tensor(name) if rows is None else file.get_slice(name)[rows]
        if array.dtype.kind in "iub":
            return array
        array = array.astype(np.float32, copy=False)
        if not np.isfinite(array).all():
            raise CheckpointError(f"{path}: {name} holds NaN or infinity.")
        return array

    def skip(self, *patterns: str) -> None:
        """Knowingly leave out the tensors that match any of these globs."""
        self._unused -= {n for n in self._unused if any(fnmatchcase(n, p) for p in patterns)}

    def check_all_used(self) -> None:
        if self._unused:
            first, *others = sorted(self._unused)
            more = f" and {len(others)} more" if others else ""
            raise CheckpointError(
                f"{self._files[first]}: unexpected tensor {first}{more}. "
                "The model that config.json describes has no place for it."
            )

    def _read_fp8(self, name: str, rows: slice | None) -> Array:
        """Times its one scale, as in Ministral 3. safetensors gives NumPy no 8-bit floats."""
        with self._files[name].open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell() + header[name]["data_offsets"][0]
            stored = np.memmap(file, np.uint8, "r", start, self.shapes[name])
        values = np.array(stored[rows or ...]).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
        self.skip(name.removesuffix("weight") + "activation_scale")  # activations stay wide
        scale = f"{name}_scale_inv"
        return values * self.read(scale, (1,) * len(self.shapes.get(scale, ())))


def _weight_files(folder: Path, stem: str) -> list[Path]:
    for single in (folder / f"{stem}.safetensors", folder / "pytorch_model.bin"):
        if single.exists():
            return [require_file(single)]
        if (index := single.with_name(f"{single.name}.index.json")).exists():
            try:
                names = {Path(name).name for name in read_json(index)["weight_map"].values()}
            except (KeyError, TypeError, AttributeError) as error:
                raise CheckpointError(f"{index}: expected a weight_map of file names.") from error
            return [require_file(folder / name) for name in sorted(names)]
    return [require_file(folder / f"{stem}.safetensors")]


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="numpy") as file:
            yield file
    except (SafetensorError, TypeError) as error:
        raise CheckpointError(
            f"{path}: cut off, or not safetensors of a known dtype ({error}). Download it again."
        ) from error


def _unpickle(path: Path) -> dict[str, Any]:
    try:
        import torch
    except ImportError as error:
        raise CheckpointError(f"{path}: reading a torch pickle needs torch. Install it.") from error
    try:
        # `weights_only` runs no code from the file.
        tensors = torch.load(path, map_location="cpu", weights_only=True)
    except (RuntimeError, EOFError, OSError, pickle.UnpicklingError) as error:
        raise CheckpointError(
            f"{path}: cut off, or it holds more than tensors. Download it again."
        ) from error
    if not isinstance(tensors, dict) or not all(map(torch.is_tensor, tensors.values())):
        raise CheckpointError(f"{path}: expected a flat dictionary of tensors.")
    return tensors
