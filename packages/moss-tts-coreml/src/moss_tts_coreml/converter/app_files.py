"""What the bundle says about itself: the app's config, its sizes, the scripts and the licence."""

import dataclasses
from importlib import resources

from bundle_spec import Draft
from bundle_spec.spec import Link, Place, Tensor
from coreml_model_kit.converter import write_apache_license
from moss_tts_coreml import contract
from moss_tts_coreml.architecture import CodecConfig, SpeechConfig
from moss_tts_coreml.contract import (
    AUDIO,
    CODEC_DECODER,
    CODEC_ENCODER,
    CODES,
    GLOBAL_DECODER,
    LOCAL_DECODER,
    Sizes,
    Token,
)
from moss_tts_coreml.converter.wheels import pack_wheel

_CREDIT = "MOSS-TTS-Nano and MOSS-Audio-Tokenizer-Nano by the OpenMOSS team, under Apache-2.0."
_SCRIPT = '''\
"""`moss-tts-coreml {command}` for the bundle in this folder. See {requirements}."""

import sys
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path

BUNDLE = Path(__file__).absolute().parent

if find_spec("moss_tts_coreml") is None:
    advice = f"The runtime is not installed. In {{BUNDLE}}, run: pip install -r {requirements}"
    if __name__ != "__main__":
        raise ModuleNotFoundError(advice, name="moss_tts_coreml")
    print(advice, file=sys.stderr)
    sys.exit(2)

from moss_tts_coreml import Pipeline

__all__ = ["Pipeline"]

if __name__ == "__main__":
    (program,) = entry_points(group="console_scripts", name="moss-tts-coreml")
    program.load()(["{command}", str(BUNDLE), *sys.argv[1:]])
'''
_SCRIPTS = {"run_coreml.py": "speak", "benchmark_coreml.py": "benchmark"}
_REQUIREMENTS = "requirements-runtime.txt"
_REQUIREMENTS_HEADER = f"""\
# What the scripts here need. From this folder, with Python 3.11 to 3.13:
#     pip install -r {_REQUIREMENTS}
# These packages are on no index, so install them together, by path. They name the other libraries
# by version ranges, since no one set of versions suits every Python.
"""
_RUNTIME = ("mlprogram", "bundle-spec", "coreml-model-kit", contract.NAME)

# For each size in `config.json`, the axes that must equal it.
_AXES = {
    "channels": [(CODEC_ENCODER, AUDIO, 1), (CODEC_DECODER, AUDIO, 1)],
    "samples_per_frame": [(CODEC_ENCODER, AUDIO, 2), (CODEC_DECODER, AUDIO, 2)],
    "codebooks": [(CODEC_ENCODER, CODES, 2), (CODEC_DECODER, CODES, 2)],
    "codebook_size": [(LOCAL_DECODER, contract.AUDIO_LOGITS, 1)],
    "hidden_size": [
        (GLOBAL_DECODER, contract.HIDDEN, 1),
        (LOCAL_DECODER, contract.GLOBAL_HIDDEN, 1),
    ],
    "context_length": [
        (GLOBAL_DECODER, contract.KEY_CACHE, 3),
        (GLOBAL_DECODER, contract.VALUE_CACHE, 3),
    ],
    "prefill_limit": [(GLOBAL_DECODER, contract.INPUT_IDS, 1)],
    "sample_rate": [],
}


def write_app_files(draft: Draft, speech: SpeechConfig, codec: CodecConfig) -> None:
    sizes = Sizes(
        sample_rate=codec.sample_rate,
        channels=codec.channels,
        samples_per_frame=codec.samples_per_frame,
        codebooks=speech.n_vq,
        codebook_size=speech.codebook_size,
        hidden_size=speech.n_embd,
        context_length=contract.CONTEXT,
        prefill_limit=contract.PREFILL_LIMIT,
    )
    _write_config(draft, sizes)
    _write_scripts(draft)
    is_compressed = draft.manifest["graphs"][contract.GLOBAL_DECODER]["compression"] != "none"
    changes = "with two of the graphs' weights rounded to fp16"
    if is_compressed:
        changes += " or compressed"
    write_apache_license(draft, _CREDIT, changes)
    _declare_sizes_and_links(draft, sizes, speech.vocab_size)


def _write_config(draft: Draft, sizes: Sizes) -> None:
    """Each graph's signature is read from its saved package, so the two cannot differ."""
    document = {
        "model_type": contract.MODEL_TYPE,
        **dataclasses.asdict(sizes),
        "special_tokens": {token.name.lower(): token.value for token in Token},
        "graphs": {
            name: {
                "precision": graph["precision"],
                "compute_units": graph["compute_units"],
                **graph["functions"]["main"],
            }
            for name, graph in draft.manifest["graphs"].items()
        },
        "sources": draft.manifest["sources"],
    }
    schema = resources.files("moss_tts_coreml") / "schemas/config.schema.json"
    draft.write_json(contract.CONFIG, document, schema=schema)


def _write_scripts(draft: Draft) -> None:
    for name, command in _SCRIPTS.items():
        draft.write_text(name, _SCRIPT.format(command=command, requirements=_REQUIREMENTS))
    lines = [_REQUIREMENTS_HEADER]
    for name, wheel in map(pack_wheel, _RUNTIME):
        draft.path(f"wheels/{name}").write_bytes(wheel)
        lines.append(f"./wheels/{name}\n")
    draft.write_text(_REQUIREMENTS, "".join(lines))


def _declare_sizes_and_links(draft: Draft, sizes: Sizes, vocab_size: int) -> None:
    for name, axes in _AXES.items():
        places = (Place(graph=graph, tensor=tensor, axis=axis) for graph, tensor, axis in axes)
        stated = Place(file=contract.CONFIG, pointer=f"/{name}")
        draft.add_dimension(name, getattr(sizes, name), stated, *places)
    draft.add_dimension("vocabulary", vocab_size)
    draft.manifest["tokenizers"][contract.TOKENIZER]["vocabulary"] = "vocabulary"
    draft.manifest["links"] = [
        Link(
            source=Tensor(graph=GLOBAL_DECODER, tensor=contract.HIDDEN),
            target=Tensor(graph=LOCAL_DECODER, tensor=contract.GLOBAL_HIDDEN),
        ),
        Link(
            source=Tensor(graph=CODEC_ENCODER, tensor=CODES),
            target=Tensor(graph=CODEC_DECODER, tensor=CODES),
        ),
    ]
