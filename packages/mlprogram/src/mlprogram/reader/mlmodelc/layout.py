"""The names and binary layouts that the reader and the writer agree on.

A compiled model has these files:

    model.mil                 the program
    coremldata.bin            the kind of model, its specification version and its description
    weights/                  the package's weight files, unchanged
    metadata.json             signatures, precisions and a count of ops, for Xcode
    analytics/coremldata.bin  the SHA-256 of the package's program
"""

import struct
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from mlprogram.errors import damaged, not_a_program
from mlprogram.reader.files import open_file
from mlprogram.reader.mlpackage import proto

PROGRAM = "model.mil"
DESCRIPTION = "coremldata.bin"
ANALYTICS = "analytics/coremldata.bin"
METADATA = "metadata.json"

BUILD_INFO = "buildInfo"
FLEXIBLE_SHAPES = "FlexibleShapeInformation"
DEFAULT_VALUES = "CoreML_InputDefaultValues"
APPLE_COMPILER, OUR_COMPILER = "coremlc", "mlprogram"
RESAMPLE_EXTRAS = {"coordinates_format": "xy", "coordinates_type": "absolute"}
"""Apple's compiler adds these to each `resample`, from iOS 16. They say what the op does anyway."""

OPSETS = {f"ios{number + 10}": f"CoreML{number}" for number in range(5, 10)}

ML_PROGRAM = 502  # the number of the field `Model.mlProgram`
HEAD = struct.Struct("<II20xQ")  # kind of model, revision of this layout, length of a tag
MIDDLE = struct.Struct("<I28xQ")  # after the tag: specification version, length of the description
TRAILER = struct.Struct("<QQ")  # after the description, for each function: its kind, and 0
COUNT = struct.Struct("<Q")
MAX_SMALL_FILE = 64 * 2**20


def read_small(path: Path) -> bytes:
    with open_file(path) as file:
        if path.stat().st_size > MAX_SMALL_FILE:
            raise damaged(path, f"it is over {MAX_SMALL_FILE // 2**20} MiB")
        return file.read()


def read_description(path: Path) -> Any:
    """`coremldata.bin`, as a `Model` message that lacks only its program."""
    data, spec = read_small(path), proto.module("Model").Model()
    kinds = {field.number: field.name for field in spec.DESCRIPTOR.oneofs_by_name["Type"].fields}
    try:
        kind, _, tag = HEAD.unpack_from(data)
        if kind not in kinds:
            raise damaged(path, "it does not describe a Core ML model")
        if kind != ML_PROGRAM:
            raise not_a_program(path.parent, kinds[kind])
        spec.specificationVersion, size = MIDDLE.unpack_from(data, HEAD.size + tag)
        start = HEAD.size + tag + MIDDLE.size
        spec.description.ParseFromString(data[start : start + size])
        TRAILER.unpack_from(data, start + size)
    except (struct.error, DecodeError, OverflowError, ValueError) as error:
        raise damaged(path, "it is cut off, or does not describe a Core ML model") from error
    return spec


def check_analytics(path: Path) -> None:
    """It is a run of sections: a name, a count, and that many pairs of strings."""
    data, at, strings = read_small(path), 0, 0
    try:
        while at < len(data) or strings or not at:
            at += COUNT.size + COUNT.unpack_from(data, at)[0]
            if strings:
                strings -= 1
            else:
                strings, at = 2 * COUNT.unpack_from(data, at)[0], at + COUNT.size
    except (struct.error, OverflowError):
        at = -1
    if at != len(data):
        raise damaged(path, "it is cut off, or is not a compiled model's")
