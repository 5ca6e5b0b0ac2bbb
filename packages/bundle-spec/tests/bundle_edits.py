"""Ways to look at a bundle and to change it behind its writer's back."""

import hashlib
import json
from contextlib import contextmanager

from toy_bundle import MODEL

from mlprogram.reader.mlpackage import proto

GONE = object()
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"


def contents(root):
    """Every file's bytes, apart from the tools' own notes."""
    paths = (path for path in root.rglob("*") if path.is_file())
    found = {path.relative_to(root).as_posix(): path.read_bytes() for path in paths}
    return {path: data for path, data in found.items() if not path.startswith(".cache/")}


def load(root, file="bundle.json"):
    return json.loads((root / file).read_bytes())


def put(root, pointer, value, file="bundle.json"):
    """Set the value at a JSON pointer. `GONE` removes it, and a function maps the old value."""
    document = parent = load(root, file)
    *keys, last = (key.replace("~1", "/") for key in pointer.split("/")[1:])
    for key in keys:
        parent = parent[int(key) if isinstance(parent, list) else key]
    last = int(last) if isinstance(parent, list) else last
    if value is GONE:
        del parent[last]
    else:
        parent[last] = value(parent[last]) if callable(value) else value
    (root / file).write_text(json.dumps(document))


def patch(path, offset, data):
    content = bytearray(path.read_bytes())
    content[offset : offset + len(data) or None] = data
    path.write_bytes(content)


def shorten(path, count):
    path.write_bytes(path.read_bytes()[:-count])


def substitute(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@contextmanager
def model_spec(package):
    spec = proto.module("Model").Model.FromString((package / MODEL).read_bytes())
    yield spec
    (package / MODEL).write_bytes(spec.SerializeToString())


def rehash(root):
    """List the files as they now are, so that only a deeper rule can notice a fault."""
    old = load(root)["files"]
    files = {
        path: {**old.get(path, {}), "size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
        for path, data in contents(root).items()
        if path not in ("bundle.json", "README.md")
    }
    put(root, "/files", files)


def rules(findings, severity=None):
    return {each.rule for each in findings if severity in (None, each.severity)}
