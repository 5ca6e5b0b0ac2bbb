"""Ways to break the toy bundle, each with the rule that must notice."""

import os
import shutil
import unicodedata
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from bundle_edits import (
    GONE,
    LFS_POINTER,
    load,
    model_spec,
    patch,
    put,
    rehash,
    shorten,
    substitute,
)
from toy_bundle import MODEL, WEIGHTS

PROBE = "probes/handover.json"
DECODE = "/graphs/decode/functions/main"
WEB_PAGE = "\n<!DOCTYPE html>\n<html><body>Sign in to this network</body></html>"


class Mutation(NamedTuple):
    """`apply` takes a bundle and a seeded generator. `rehashed` is the rule after `rehash`."""

    rule: str
    apply: Callable
    rehashed: str | None


def deep(rule, apply):
    """A fault that fresh hashes do not hide."""
    return Mutation(rule, apply, rule)


def shallow(rule, apply):
    """A fault in the list of files alone, which fresh hashes mend."""
    return Mutation(rule, apply, None)


def field(rule, pointer, value, file="bundle.json"):
    kind = shallow if file == "bundle.json" and pointer.startswith("/files") else deep
    return kind(rule, lambda root, _: put(root, pointer, value, file))


INDEX = {"file": "config.json", "pointer": "/nothing", "folder": "voices", "suffix": ".json"}


def with_an_empty_item(root, _):
    (root / "head.mlpackage/Data/extra").mkdir()
    put(root, "/itemInfoEntries/extra", {"path": "extra"}, "head.mlpackage/Manifest.json")


def write(path, content):
    data = content.encode() if isinstance(content, str) else content
    return lambda root, _: (root / path).write_bytes(data)


def remove(path):
    return lambda root, _: (shutil.rmtree if (root / path).is_dir() else os.remove)(root / path)


def rename(path, name):
    return lambda root, _: (root / path).rename(root / name)


def cut(path, most):
    return lambda root, random: shorten(root / path, random.randint(1, most))


def overwrite(path, offset, data):
    return lambda root, _: patch(root / path, offset, data)


def reword(path, old, new):
    return lambda root, _: substitute(root / path, old, new)


def flip_bit(path, within):
    """Among a file's last bytes, which hold values and no structure."""

    def apply(root, random):
        data = bytearray((root / path).read_bytes())
        data[-random.randint(1, within)] ^= 1
        (root / path).write_bytes(data)

    return apply


def link(path):
    def apply(root, _):
        (root / path).rename(root.parent / "blob")
        (root / path).symlink_to(os.path.relpath(root.parent / "blob", (root / path).parent))

    return apply


def respec(package, change):
    def apply(root, _):
        with model_spec(root / f"{package}.mlpackage") as spec:
            change(spec)

    return apply


def resave(change):
    return lambda root, _: np.save(root / "rope.npy", change(np.load(root / "rope.npy")))


def poison(value):
    def apply(root, random):
        patch(root / "scales.bin", 2 * random.randrange(16), np.float16(value).tobytes())

    return apply


def list_as(path):
    return lambda root, _: put(root, "/files", lambda files: {**files, path: files["LICENSE"]})


def both(*steps):
    return lambda root, random: [step(root, random) for step in steps]


def array(feature):
    return feature.type.multiArrayType


def _double_context(root, _):
    put(root, "/dimensions/block/value", 16)
    put(root, "/block", 16, "config.json")


def _drop_package(root, _):
    shutil.rmtree(root / "decode.mlpackage")
    put(root, "/graphs/decode/formats/mlpackage", GONE)
    put(root, "/variants", GONE)
    kept = {k: v for k, v in load(root)["files"].items() if not k.startswith("decode.mlpackage")}
    put(root, "/files", kept)


def _rename_compiled_output(root, _):
    for path in (root / "decode.mlmodelc/model.mil", root / "decode.mlmodelc/coremldata.bin"):
        path.write_bytes(path.read_bytes().replace(b"hidden", b"hiding"))


def _forget_origin(root, _):
    put(root, "/graphs/decode/compiled_from", GONE)


FILES = {
    "file deleted": Mutation("file-missing", remove("config.json"), "manifest-reference"),
    # https://github.com/FluidInference/FluidAudio/issues/649
    "tokenizer left out": Mutation("file-missing", remove("tokenizer.json"), "manifest-reference"),
    "sidecar deleted": Mutation("file-missing", remove("rope.npy"), "manifest-reference"),
    "schema deleted": Mutation("file-missing", remove("schemas"), "manifest-reference"),
    "probe deleted": Mutation("file-missing", remove(PROBE), "manifest-reference"),
    "licence deleted": Mutation("file-missing", remove("LICENSE"), "license-missing"),
    "notice emptied": Mutation("file-size", write("NOTICE", ""), "license-missing"),
    # https://github.com/FluidInference/FluidAudio/issues/514
    "model renamed": Mutation(
        "file-missing", rename("decode.mlmodelc", "ctc.mlmodelc"), "graph-undeclared"
    ),
    "model's case changed": Mutation(
        "file-name", rename("head.mlpackage", "Head.mlpackage"), "manifest-reference"
    ),
    "name decomposed": Mutation(
        "file-name",
        rename("voices/é.json", unicodedata.normalize("NFD", "voices/é.json")),
        "verification-stale",
    ),
    "names differ in case": shallow("file-name-clash", list_as("license")),
    "folders differ in case": shallow("file-name-clash", list_as("Voices/other.json")),
    "names differ in form": shallow("file-name-clash", list_as("voices/e\u0301.json")),
    "stray file": shallow("file-not-published", write("notes.txt", "hello")),
    "key in the list": deep(
        "file-private", both(write("a.pem", "x"), lambda root, _: rehash(root))
    ),
    "index without a voice": deep("index-differs", lambda root, _: put(root, "/indexes", [INDEX])),
    "empty folder in a package": deep("graph-empty-folder", with_an_empty_item),
    "stray file in a package": Mutation(
        "file-unlisted", write("head.mlpackage/x", "x"), "verification-stale"
    ),
    "bit flipped in a sidecar": Mutation(
        "file-hash", flip_bit("embed.bin", 512), "verification-stale"
    ),
    "bit flipped in weights": Mutation(
        "file-hash", flip_bit(f"decode.mlpackage/{WEIGHTS}", 64), "compiled-stale"
    ),
    "wrong listed size": field("file-size", "/files/LICENSE/size", 1),
    "wrong listed hash": field("file-hash", "/files/LICENSE/sha256", "0" * 64),
    # https://github.com/huggingface/swift-coreml-transformers/issues/15
    "model is a pointer": deep("file-lfs-pointer", write(f"head.mlpackage/{MODEL}", LFS_POINTER)),
    "weights are a pointer": deep(
        "file-lfs-pointer", write(f"head.mlpackage/{WEIGHTS}", LFS_POINTER)
    ),
    "sidecar is a pointer": deep("file-lfs-pointer", write("embed.bin", LFS_POINTER)),
    # https://github.com/apple/ml-stable-diffusion/issues/5
    "weights are a link": deep("file-symlink", link(f"head.mlpackage/{WEIGHTS}")),
    "package is a link": Mutation("file-symlink", link("head.mlpackage"), "manifest-reference"),
    "manifest is a link": deep("file-symlink", link("bundle.json")),
    "file is a pipe": Mutation(
        "file-unreadable",
        both(remove("rope.npy"), lambda root, _: os.mkfifo(root / "rope.npy")),
        "manifest-reference",
    ),
    "path climbs out": shallow("path-outside", list_as("../secret")),
    "path is absolute": shallow("path-outside", list_as("/secret")),
    "path has a backslash": shallow("path-outside", list_as("..\\secret")),
    "path is git's": shallow("path-outside", list_as(".git/config")),
    "graph is outside": field("path-outside", "/graphs/head/formats/mlpackage", "../a.mlpackage"),
    "licence is outside": field("path-outside", "/licenses/0/files/0", "../LICENSE"),
    "variant names nothing": field("manifest-reference", "/variants/fast/paths/0", "nothing"),
    "variant splits a model": field(
        "variant-incomplete", "/variants/fast/paths/0", "decode.mlpackage/Data"
    ),
    "config cut off": deep("file-json", write("config.json", '{"width": 3')),
    "voice has NaN": deep("file-json", write("voices/é.json", '{"codes": [NaN]}')),
    "config has a wrong type": field("file-schema", "/rate", "fast", "config.json"),
    "config lacks a key": field("file-schema", "/width", GONE, "config.json"),
    "schema is no schema": field("schema-invalid", "/type", 3, "schemas/config.schema.json"),
    "schema refers outside": field(
        "schema-invalid", "/$ref", "x.json", "schemas/config.schema.json"
    ),
    "schema refers to itself": field("schema-invalid", "/$ref", "#", "schemas/config.schema.json"),
}

MANIFEST = {
    "no name": field("manifest-schema", "/name", GONE),
    "no graphs": field("manifest-schema", "/graphs", GONE),
    "version is not one": field("manifest-schema", "/version", "latest"),
    "unknown compute units": field("manifest-schema", "/graphs/head/compute_units", "ane"),
    "size is text": field("manifest-schema", "/files/LICENSE/size", "11"),
    "axis is a float": field("manifest-schema", "/dimensions/width/places/1/axis", 1.0),
    "waiver has no reason": field("manifest-schema", "/graphs/head/waivers", [{"rule": "x"}]),
    "licence names no file": field("license-missing", "/licenses/0/files", []),
    "comparison failed": field("verification-failed", "/verification/comparisons/0/passed", False),
    "another digest": field("verification-stale", "/verification/digest", "0" * 64),
}

GRAPHS = {
    "weights deleted": deep("graph-damaged", remove(f"prefill.mlpackage/{WEIGHTS}")),
    "weights cut in the last blob": deep("graph-damaged", cut(f"prefill.mlpackage/{WEIGHTS}", 60)),
    "weight record damaged": deep(
        "graph-damaged", overwrite(f"head.mlpackage/{WEIGHTS}", 64, b"\0")
    ),
    "model cut off": deep("graph-damaged", cut(f"head.mlpackage/{MODEL}", 300)),
    "index deleted": deep("graph-damaged", remove("head.mlpackage/Manifest.json")),
    "index names a lost item": field(
        "graph-damaged", "/itemInfoEntries/x", {"path": "lost"}, "head.mlpackage/Manifest.json"
    ),
    "not an ML Program": deep(
        "graph-unsupported", respec("head", lambda spec: spec.neuralNetwork.SetInParent())
    ),
    "graph undeclared": field("graph-undeclared", "/graphs/decode/formats/mlmodelc", GONE),
    "range narrowed": deep(
        "graph-signature",
        respec(
            "prefill",
            lambda s: setattr(
                array(s.description.input[0]).shapeRange.sizeRanges[0], "upperBound", 4
            ),
        ),
    ),
    "output widened": deep(
        "graph-signature",
        respec("prefill", lambda s: setattr(array(s.description.output[0]), "dataType", 65568)),
    ),
    "function dropped": deep(
        "graph-signature", respec("head", lambda s: s.description.functions.pop())
    ),
    "state undeclared": field("graph-signature", f"{DECODE}/states", {}),
    "wrong shape declared": field("graph-signature", f"{DECODE}/inputs/x/shape", [1, 64]),
    "wrong range declared": field(
        "graph-signature", "/graphs/prefill/functions/main/inputs/x/ranges/0/0", 2
    ),
    "wrongly optional": field("graph-signature", f"{DECODE}/inputs/x/optional", True),
    "wrong default function": field("graph-signature", "/graphs/head/default_function", "t2"),
    "iOS too low": field("minimum-os", "/minimum_os/ios", "17.4"),
    "macOS too low": field("minimum-os", "/minimum_os/macos", "9"),
    "required format absent": field("format-missing", "/required_formats", ["mlmodelc"]),
    # https://github.com/soniqo/speech-swift/issues/313
    "compiled only": deep("package-missing", _drop_package),
    # https://github.com/exPHAT/SwiftWhisper/issues/15
    "compiled weights deleted": deep("graph-damaged", remove("decode.mlmodelc/weights")),
    "compiled weights cut": deep(
        "graph-damaged", lambda root, _: shorten(root / "decode.mlmodelc/weights/weight.bin", 1000)
    ),
    "compiled program cut": deep("graph-damaged", cut("decode.mlmodelc/model.mil", 100)),
    "compiled data deleted": deep("graph-damaged", remove("decode.mlmodelc/coremldata.bin")),
    "compiled with other names": deep(
        "compiled-differs",
        both(remove("decode.mlmodelc/metadata.json"), _rename_compiled_output),
    ),
    "compiled summary with other names": deep(
        "graph-damaged", reword("decode.mlmodelc/metadata.json", '"x"', '"y"')
    ),
    "compiled summary with other shapes": deep(
        "graph-damaged", reword("decode.mlmodelc/metadata.json", "32", "64")
    ),
    "compiled program with other names": deep(
        "graph-damaged", reword("decode.mlmodelc/model.mil", "hidden", "h")
    ),
    "compiled with another op": deep(
        "compiled-program", reword("decode.mlmodelc/model.mil", "= add(", "= sub(")
    ),
    "compiled with another constant": deep(
        "compiled-program", reword("decode.mlmodelc/model.mil", "[1]>([0])", "[1]>([-2])")
    ),
    # https://github.com/altic-dev/FluidVoice/issues/353
    **{
        f"{path} is a web page": deep("file-web-page", write(path, WEB_PAGE))
        for path in (
            "decode.mlmodelc/coremldata.bin",
            "decode.mlmodelc/weights/weight.bin",
            f"head.mlpackage/{MODEL}",
            "embed.bin",
        )
    },
    **{
        f"compiled {name} is a server's error": deep(
            "graph-damaged", write(f"decode.mlmodelc/{name}", '{"error": "Entry not found"}')
        )
        for name in ("coremldata.bin", "analytics/coremldata.bin", "metadata.json", "model.mil")
    },
    "compiled by another": field("compiled-by", "/graphs/decode/compiled_by", "coremlc 1.0"),
    "compiled from another": field("compiled-stale", "/graphs/decode/compiled_from", "0" * 64),
    "compiled by hand from another": Mutation(
        "file-hash",
        both(_forget_origin, flip_bit("decode.mlmodelc/weights/weight.bin", 64)),
        "compiled-stale",
    ),
}

RELATIONS = {
    # https://github.com/Anemll/Anemll/issues/54
    "context doubled": deep("dimension-differs", _double_context),
    "config disagrees": field("dimension-differs", "/width", 64, "config.json"),
    "config lacks the value": field("dimension-differs", "/block", GONE, "config.json"),
    "tokenizer is smaller": field("dimension-differs", "/added_tokens", [], "tokenizer.json"),
    "place in no graph": field("manifest-reference", "/dimensions/width/places/1/graph", "x"),
    "place on no tensor": field("manifest-reference", "/dimensions/width/places/1/tensor", "y"),
    "place on no axis": field("manifest-reference", "/dimensions/width/places/1/axis", 2),
    "place in no sidecar": field("manifest-reference", "/dimensions/width/places/2/sidecar", "x"),
    "bucket absent": field("bucket-missing", "/buckets/1/function", "t4"),
    "bucket of another size": field("dimension-differs", "/buckets/1/function", "t1"),
    "link to another shape": field("link-mismatch", "/links/0/target/function", "t2"),
    "link to another dtype": field("link-mismatch", f"{DECODE}/outputs/hidden/dtype", "float32"),
    "link to no input": field("manifest-reference", "/links/0/target/tensor", "logits"),
    "state linked to an input": field("manifest-reference", "/links/1/target/tensor", "x"),
    "states differ": field("state-mismatch", f"{DECODE}/states/cache/shape", [2, 32]),
}

DATA = {
    "sidecar cut off": deep("sidecar-layout", cut("embed.bin", 500)),
    "array cut off": deep("sidecar-layout", cut("rope.npy", 100)),
    "array has no header": deep("sidecar-layout", write("rope.npy", b"\1" * 128)),
    "array has another dtype": deep("sidecar-layout", resave(lambda x: x.astype(np.int32))),
    "array is transposed": deep("sidecar-layout", resave(lambda x: x.T.copy())),
    "array is column-major": deep("sidecar-layout", resave(np.asfortranarray)),
    "array is big-endian": deep("sidecar-layout", resave(lambda x: x.astype(">f4"))),
    "wrong dtype declared": field("sidecar-layout", "/sidecars/embed.bin/dtype", "float16"),
    "scale is NaN": deep("sidecar-not-finite", poison(np.nan)),
    "scale overflowed": deep("sidecar-not-finite", poison(-np.inf)),
    "scales on the wrong axis": field("sidecar-scales", "/sidecars/embed.bin/scales/axis", 1),
    "scales are integers": field("sidecar-scales", "/sidecars/scales.bin/dtype", "int16"),
    "scales undeclared": field("manifest-reference", "/sidecars/scales.bin", GONE),
    "added token past the end": field(
        "tokenizer-range", "/added_tokens/0/id", 16, "tokenizer.json"
    ),
    "negative id": field("tokenizer-range", "/model/vocab/a", -1, "tokenizer.json"),
    "tokenizer has no vocabulary": field(
        "tokenizer-damaged", "/model/vocab", GONE, "tokenizer.json"
    ),
    "pieces cut off": deep("tokenizer-damaged", cut("tokenizer.model", 50)),
    "vocabulary undeclared": field("manifest-reference", "/dimensions/vocabulary", GONE),
    "probe is not JSON": deep("file-json", write(PROBE, "{")),
    "probe has no bound": field("probe-schema", "/calls/0/expected/hidden/tolerance", {}, PROBE),
    "probe calls no graph": field("probe-call", "/calls/2/graph", "tail", PROBE),
    "probe lacks an input": field("probe-call", "/calls/0/inputs", {}, PROBE),
    "probe's input too long": field("probe-call", "/calls/0/inputs/x/shape", [9, 32], PROBE),
    "probe reads ahead": field("probe-call", "/calls/2/inputs/hidden/call", 2, PROBE),
    "probe lacks a state": field("probe-call", "/calls/0/state", GONE, PROBE),
    "probe shares a state": field("probe-call", "/calls/1/state", "p", PROBE),
    "hand-over has no link": field("probe-call", "/links/1", GONE),
    "probe's data cut off": deep("probe-data", cut("probes/handover.bin", 60)),
}

MUTATIONS = FILES | MANIFEST | GRAPHS | RELATIONS | DATA
