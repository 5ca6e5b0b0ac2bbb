"""Packs an installed package of ours back into a wheel, with no source tree and no network."""

import base64
import hashlib
import io
import zipfile
from collections.abc import Iterator
from importlib import metadata, resources
from importlib.resources.abc import Traversable

_TAG = "py3-none-any"
_WHEEL = f"Wheel-Version: 1.0\nGenerator: {__name__}\nRoot-Is-Purelib: true\nTag: {_TAG}\n"
# An installer adds other files to these, and some of them hold paths of the machine.
_METADATA = ("METADATA", "entry_points.txt", "licenses/LICENSE")


def pack_wheel(distribution: str) -> tuple[str, bytes]:
    """The wheel's file name and bytes, which are the same however the package was installed."""
    installed, package = metadata.distribution(distribution), distribution.replace("-", "_")
    stem = f"{package}-{installed.version}"
    files = dict(_files(resources.files(package), package))
    for name in _METADATA:
        if (text := installed.read_text(name)) is not None:
            files[f"{stem}.dist-info/{name}"] = text.encode()
    files[f"{stem}.dist-info/WHEEL"] = _WHEEL.encode()
    record = f"{stem}.dist-info/RECORD"
    rows = [f"{name},sha256={_digest(data)},{len(data)}\n" for name, data in files.items()]
    files[record] = "".join([*rows, f"{record},,\n"]).encode()

    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as wheel:
        for name, data in files.items():
            entry = zipfile.ZipInfo(name)  # with a fixed date
            entry.external_attr = 0o100644 << 16
            wheel.writestr(entry, data, zipfile.ZIP_DEFLATED)
    return f"{stem}-{_TAG}.whl", packed.getvalue()


def _files(folder: Traversable, path: str) -> Iterator[tuple[str, bytes]]:
    for child in sorted(folder.iterdir(), key=lambda child: child.name):
        if child.name.startswith((".", "__pycache__")) or child.name.endswith("~"):
            continue
        if child.is_dir():
            yield from _files(child, f"{path}/{child.name}")
        else:
            yield f"{path}/{child.name}", child.read_bytes()


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
