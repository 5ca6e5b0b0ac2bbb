"""Writes a package's weight files anew, a tensor at a time."""

from collections.abc import Hashable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO, Self

from mlprogram.reader.mlpackage.package import Package
from mlprogram.reader.program import Constant
from mlprogram.reader.weights import HEADER, RECORD, SENTINEL, SLOT, VERSION, WeightFile
from mlprogram.types import Array

_PREFIX = "@model_path/"
_DTYPE_CODES = {"float16": 1, "float32": 2}


class WeightWriter:
    """`package` has been read whole, and `folder` is where its new model file will be."""

    def __init__(self, package: Package, folder: Path) -> None:
        self._sources, self._folder = package.weight_files, folder
        self._files: dict[str, BinaryIO] = {}
        self._offsets: dict[str, dict[Hashable, int]] = {name: {} for name in self._sources}
        self._open = ExitStack()

    def __enter__(self) -> Self:
        for name in self._sources:
            self._files[name] = self._open.enter_context((self._folder / name).open("wb"))
            self._files[name].write(bytes(SLOT))
        return self

    def __exit__(self, *_: Any) -> None:
        with self._open:
            for name, file in self._files.items():
                file.seek(0)
                file.write(HEADER.pack(len(self._offsets[name]), VERSION))

    def copy(self, file_name: str, offset: int) -> int:
        """The new offset of one of the package's own tensors."""
        name = file_name.removeprefix(_PREFIX)
        if offset not in self._offsets[name]:
            source = self._sources[name]
            assert isinstance(source, WeightFile)
            record = source.read(offset, SLOT).tobytes()
            _, code, size, start = RECORD.unpack_from(record)
            # The rest of a record counts the unused bits after a tensor of under 8 bits a value.
            self._append(name, offset, code, source.read(start, size), record[RECORD.size :])
        return self._offsets[name][offset]

    def add(self, constant: Constant) -> tuple[str, int]:
        """The file and the offset of a new tensor."""
        name = min(self._files)
        if constant.key not in self._offsets[name]:
            self._append(name, constant.key, _DTYPE_CODES[constant.type.dtype], constant.read())
        return _PREFIX + name, self._offsets[name][constant.key]

    def _append(self, name: str, key: Hashable, code: int, data: Array, rest: bytes = b"") -> None:
        file = self._files[name]
        file.write(bytes(-file.tell() % SLOT))
        offset = self._offsets[name][key] = file.tell()
        record = RECORD.pack(SENTINEL, code, data.nbytes, offset + SLOT) + rest
        file.write(record.ljust(SLOT, b"\0"))
        data.tofile(file)
