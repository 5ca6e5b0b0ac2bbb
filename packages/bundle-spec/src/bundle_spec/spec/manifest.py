"""`bundle.json`, typed. It stays plain JSON, so that fields from a later version survive edits."""

import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Literal, NotRequired, TypedDict

from bundle_spec.errors import BundleError
from bundle_spec.spec import schema
from bundle_spec.strict_json import read_json
from mlprogram import ComputeUnits

MANIFEST = "bundle.json"
CARD = "README.md"
CHANGELOG = "CHANGELOG.md"
SPEC_VERSION = "1.2"
MAX_MANIFEST_BYTES = 16 * 2**20
LICENSE_NAMES = ("license", "licence", "notice", "copying")
UNNAMED_LICENSE = "NOASSERTION"  # SPDX's id for one that nobody has stated
_FOR_PEOPLE = (".md", ".html", ".pdf", ".png", ".jpg", ".svg", ".wav", ".mp3", ".flac")

Compiler = Literal["auto", "apple", "portable"]
Format = Literal["mlpackage", "mlmodelc"]
Platform = Literal["ios", "macos"]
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
    added: NotRequired[bool]  # by a person, so a rebuild keeps it
    by_hand: NotRequired[bool]  # no tool wrote these bytes, so none may replace them
    chosen: NotRequired[bool]  # by a person, so it is sent though it looks private
    measurement: NotRequired[bool]  # of this build, such as a benchmark's figures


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
    compiled_from: NotRequired[str]  # the digest of the package that the compiler was given
    compiled_by: NotRequired[str]  # the compiler's name and version, as the model gives them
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


class Inside(TypedDict):
    """Where a sidecar's rows lie in a graph's weights: `rows` of them from each offset on."""

    graph: str
    offsets: list[int]
    rows: int
    sha256: str
    palette: NotRequired[list[float]]


class Sidecar(TypedDict):
    dtype: str
    shape: list[int]
    scales: NotRequired[Scales]
    inside: NotRequired[Inside]


class Tokenizer(TypedDict):
    format: Literal["huggingface", "sentencepiece"]
    vocabulary: NotRequired[str]  # the dimension that every id must stay below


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
    config: NotRequired[dict[str, str]]  # the SHA-256 of each other file that the app reads
    comparisons: list[Comparison]


class Replay(TypedDict):
    digest: str
    sidecar_digest: NotRequired[str]
    engine: str
    compute_units: dict[str, ComputeUnits]  # for each graph that ran
    devices: NotRequired[list[str]]  # that the machine has: "cpu", "gpu", "neural_engine"
    os: str
    chip: str
    repeats: int
    passed: bool


class Built(TypedDict):
    """What the build itself wrote. Where the manifest says otherwise, a person has set that."""

    by: str
    name: str
    licenses: list[str]


class JsonPlace(TypedDict):
    file: str
    pointer: str


class Index(JsonPlace):
    """A list in a JSON file, of the listed files in `folder` that end in `suffix`, without it."""

    folder: str
    suffix: str


class Example(TypedDict):
    """A few lines that run in the bundle's folder, and the sentence that leads to them."""

    text: str
    language: str  # such as "sh" or "python"
    code: str


class Card(TypedDict, total=False):
    """What the model card says that cannot be read off the files. All of it is plain text."""

    task: str  # the Hub's `pipeline_tag`
    tags: list[str]
    languages: list[str]
    tuned_from: list[str]  # models on the Hub, for a source that is not there itself
    notes: list[str]  # paragraphs that follow the description
    facts: dict[str, str]  # by label, such as "Context"
    examples: list[Example]
    variant: str  # that is enough for the examples
    subjects: dict[str, str]  # a reader's words for what is compared, with "*" for the rest


class Manifest(TypedDict):
    spec_version: str
    name: str
    version: str
    description: NotRequired[str]
    card: NotRequired[Card]
    stand_in: NotRequired[bool]
    licenses: NotRequired[list[License]]
    sources: NotRequired[dict[str, Source]]
    tools: NotRequired[dict[str, str]]
    built: NotRequired[Built]
    minimum_os: dict[str, str]
    required_formats: NotRequired[list[Format]]
    graphs: dict[str, Graph]
    variants: NotRequired[dict[str, Variant]]
    dimensions: NotRequired[dict[str, Dimension]]
    buckets: NotRequired[list[Bucket]]
    links: NotRequired[list[Link]]
    sidecars: NotRequired[dict[str, Sidecar]]
    tokenizers: NotRequired[dict[str, Tokenizer]]
    indexes: NotRequired[list[Index]]
    settings: NotRequired[list[JsonPlace]]  # names and sizes that an app takes from its config
    unread: NotRequired[list[str]]  # files that no app reads
    probes: NotRequired[list[str]]
    verification: NotRequired[Verification]
    replays: NotRequired[list[Replay]]
    files: dict[str, File]
    declared_digest: NotRequired[str]  # of the fields as a tool wrote them, to detect hand edits


def new_manifest(name: str, version: str) -> Manifest:
    return Manifest(
        spec_version=SPEC_VERSION, name=name, version=version, minimum_os={}, graphs={}, files={}
    )


def read_unchecked(root: Path) -> Manifest:
    """The manifest as it is written, unless it is of a later major version."""
    path = root / MANIFEST
    if not path.is_file():
        raise BundleError(
            f"{root}: expected a bundle, but there is no {MANIFEST}. "
            "`coreml-bundle init` writes one."
        )
    manifest = read_json(path, limit=MAX_MANIFEST_BYTES)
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
    schema.require(manifest, "bundle", root / MANIFEST)
    return manifest


def has_hand_marks(manifest: Manifest) -> bool:
    """Whether every file that a person wrote or changed is marked `by_hand`."""
    return manifest["spec_version"] != "1.0"


def fold(path: str) -> str:
    """A path as a Mac's disk compares it, with no regard to case or Unicode form."""
    return unicodedata.normalize("NFD", unicodedata.normalize("NFD", path).casefold())


def name_clashes(paths: Iterable[str]) -> list[list[str]]:
    """Each group of files or folders that would be one on such a disk."""
    spellings = defaultdict(set)
    for path in set[str]().union(*map(lineage, paths)):
        folder, _, name = path.rpartition("/")
        spellings[folder, fold(name)].add(path)
    return sorted(sorted(group) for group in spellings.values() if len(group) > 1)


def is_inside(relative: str) -> bool:
    """Whether a manifest's path stays within the bundle, on any system."""
    parts = relative.split("/")
    return not ({"", ".", ".."} & set(parts) or {"\\", "\0"} & set(relative))


def path_in(root: Path, relative: str) -> Path:
    if not is_inside(relative):
        raise BundleError(f"{root / MANIFEST}: the path {relative!r} leaves the bundle.")
    return root / relative


def lineage(relative: str) -> Iterator[str]:
    """A path, then each folder that it lies in."""
    while relative:
        yield relative
        relative = relative.rpartition("/")[0]


def is_under(relative: str, folders: Collection[str]) -> bool:
    """Whether a path is one of `folders`, or lies in one."""
    return any(path in folders for path in lineage(relative))


def model_folder(relative: str) -> str | None:
    """The package or compiled model that a file belongs to."""
    folders = reversed(list(lineage(relative))[1:])
    return next((path for path in folders if path.endswith((".mlpackage", ".mlmodelc"))), None)


def model_folders(paths: Iterable[str]) -> set[str]:
    """The packages and compiled models that these files belong to."""
    return set(filter(None, map(model_folder, paths)))


def format_of(relative: str) -> Format:
    return "mlmodelc" if relative.endswith(".mlmodelc") else "mlpackage"


def source_of(graph: Graph) -> str:
    """The path of a graph's package, or of its compiled model if it has no package."""
    return graph["formats"].get("mlpackage") or graph["formats"].get("mlmodelc", "")


def is_for_people(relative: str) -> bool:
    """Whether a file's name says that it is a document, a picture or a recording."""
    name = relative.rpartition("/")[2].lower()
    return name.endswith(_FOR_PEOPLE) or name.startswith(LICENSE_NAMES)


def is_set_aside(relative: str) -> bool:
    return any(fold(each).endswith(".orig") for each in lineage(relative))


def indexed_names(manifest: Manifest, index: Index) -> list[str]:
    """The names that an index must list, sorted."""
    paths = (path.rpartition("/") for path in manifest["files"] if path.endswith(index["suffix"]))
    names = (name for folder, _, name in paths if folder == index["folder"])
    return sorted(name.removesuffix(index["suffix"]) for name in names)


def graphs_by_path(manifest: Manifest) -> dict[str, Graph]:
    """Each declared package or compiled model, with its graph."""
    graphs = manifest["graphs"].values()
    return {path: graph for graph in graphs for path in graph["formats"].values()}


def data_files(manifest: Manifest) -> set[str]:
    """The sidecars and the tokenizers."""
    return {*manifest.get("sidecars", {}), *manifest.get("tokenizers", {})}


def tokenizer_folders(manifest: Manifest) -> set[str]:
    return {path.rpartition("/")[0] for path in manifest.get("tokenizers", {})}


def license_files(manifest: Manifest) -> set[str]:
    return {path for terms in manifest.get("licenses", []) for path in terms["files"]}


def verified_config(manifest: Manifest) -> dict[str, str]:
    """The hashes of the app's config files, as the verification recorded them. Not a copy."""
    return manifest["verification"].get("config", {}) if "verification" in manifest else {}


def probe_data(probe: str) -> str:
    """The file that holds a probe's arrays."""
    return probe.removesuffix(".json") + ".bin"


def probe_files(manifest: Manifest) -> set[str]:
    probes = manifest.get("probes", [])
    return {*probes, *map(probe_data, probes)}
