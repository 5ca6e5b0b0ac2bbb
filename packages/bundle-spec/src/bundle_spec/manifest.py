"""`bundle.json`, typed. It stays plain JSON, so that fields from a later version survive edits."""

from pathlib import Path, PurePosixPath
from typing import Literal, NotRequired, TypedDict

from bundle_spec import schema
from bundle_spec.errors import BundleError
from bundle_spec.textfile import read_json
from mlprogram import ComputeUnits

MANIFEST = "bundle.json"
SPEC_VERSION = "1.0"

Format = Literal["mlpackage", "mlmodelc"]
Precision = Literal["float16", "float32", "mixed"]


class License(TypedDict):
    id: str
    files: list[str]
    credit: NotRequired[str]


class Source(TypedDict):
    location: str  # a Hub id, a folder's name, or "stand-in"
    revision: NotRequired[str]
    sha256: NotRequired[str]


class File(TypedDict):
    size: int
    sha256: str
    schema: NotRequired[str]


class Variant(TypedDict):
    description: NotRequired[str]
    paths: list[str]  # files, or folders with all that is in them


class Feature(TypedDict):
    dtype: str
    shape: NotRequired[list[int]]
    ranges: NotRequired[list[list[int | None]]]
    enumerated: NotRequired[list[list[int]]]
    optional: NotRequired[bool]


class Function(TypedDict):
    inputs: dict[str, Feature]
    outputs: dict[str, Feature]
    states: dict[str, Feature]


class Waiver(TypedDict):
    rule: str
    tensors: NotRequired[list[str]]
    reason: str


class Graph(TypedDict):
    role: str
    formats: dict[Format, str]
    precision: NotRequired[Precision]
    compression: NotRequired[str]
    compute_units: ComputeUnits
    default_function: str
    functions: dict[str, Function]
    waivers: NotRequired[list[Waiver]]


class Tensor(TypedDict):
    graph: str
    function: NotRequired[str]
    tensor: str


class Place(TypedDict, total=False):
    """A tensor's axis, a sidecar's axis, a value in a JSON file, or a tokenizer's size."""

    graph: str
    function: str
    tensor: str
    sidecar: str
    axis: int
    file: str
    pointer: str
    tokenizer: str


class Dimension(TypedDict):
    value: int
    places: list[Place]


class Bucket(TypedDict):
    graph: str
    function: str
    dimensions: dict[str, Dimension]


class Link(TypedDict):
    """An output that feeds an input, or a state that is handed to a state."""

    source: Tensor
    target: Tensor


class Scales(TypedDict):
    """A real value is stored value x scale / divisor, with one scale for each index of `axis`."""

    path: str
    axis: int
    divisor: float


class Sidecar(TypedDict):
    dtype: str
    shape: list[int]
    scales: NotRequired[Scales]


class Tokenizer(TypedDict):
    format: Literal["huggingface", "sentencepiece"]
    vocabulary: str  # the dimension that every id must stay below


class Figure(TypedDict):
    value: float | None  # None if it was not finite
    minimum: NotRequired[float]
    maximum: NotRequired[float]


class Comparison(TypedDict):
    subject: str
    reference: str
    engine: str
    figures: dict[str, Figure]
    passed: bool


class Verification(TypedDict):
    digest: str
    comparisons: list[Comparison]


class Manifest(TypedDict):
    spec_version: str
    name: str
    version: str
    description: NotRequired[str]
    stand_in: NotRequired[bool]
    licenses: NotRequired[list[License]]
    sources: NotRequired[dict[str, Source]]
    tools: NotRequired[dict[str, str]]
    minimum_os: dict[str, str]
    required_formats: NotRequired[list[Format]]
    graphs: dict[str, Graph]
    variants: NotRequired[dict[str, Variant]]
    dimensions: NotRequired[dict[str, Dimension]]
    buckets: NotRequired[list[Bucket]]
    links: NotRequired[list[Link]]
    sidecars: NotRequired[dict[str, Sidecar]]
    tokenizers: NotRequired[dict[str, Tokenizer]]
    probes: NotRequired[list[str]]
    verification: NotRequired[Verification]
    files: dict[str, File]


def new_manifest(name: str, version: str) -> Manifest:
    return Manifest(
        spec_version=SPEC_VERSION, name=name, version=version, minimum_os={}, graphs={}, files={}
    )


def read_unchecked(root: Path) -> Manifest:
    """The manifest as it is written, unless it is of a later major version."""
    path = root / MANIFEST
    if not path.is_file():
        raise BundleError(f"{root}: expected a bundle, but there is no {MANIFEST}.")
    manifest = read_json(path)
    version = manifest.get("spec_version") if isinstance(manifest, dict) else None
    major = str(version).partition(".")[0]
    if major.isdecimal() and major not in ("0", SPEC_VERSION.partition(".")[0]):
        raise BundleError(
            f"{path}: expected spec version {SPEC_VERSION}, found {version}. Upgrade bundle-spec."
        )
    return manifest


def read_manifest(root: Path) -> Manifest:
    """The manifest, known to fit its schema."""
    manifest = read_unchecked(root)
    for pointer, message in schema.violations(manifest, schema.builtin("bundle")):
        raise BundleError(
            f"{root / MANIFEST}#{pointer}: {message}. `coreml-bundle validate` lists every fault."
        )
    return manifest


def is_inside(relative: str) -> bool:
    """Whether a manifest's path stays within the bundle, on any system."""
    parts = relative.split("/")
    return not ({"", ".", ".."} & set(parts) or {"\\", "\0"} & set(relative))


def path_in(root: Path, relative: str) -> Path:
    if not is_inside(relative):
        raise BundleError(f"{root / MANIFEST}: the path {relative!r} leaves the bundle.")
    return root / relative


def is_under(relative: str, folders: set[str]) -> bool:
    """Whether a path is one of `folders`, or lies in one."""
    return relative in folders or any(str(p) in folders for p in PurePosixPath(relative).parents)
