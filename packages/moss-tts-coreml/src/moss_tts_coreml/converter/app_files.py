"""What the bundle says about itself: the app's config, the scripts and the licence."""

import dataclasses
from importlib import resources

from bundle_spec import Draft
from coreml_model_kit.converter import write_apache_license
from moss_tts_coreml import contract
from moss_tts_coreml.architecture import CodecConfig, SpeechConfig
from moss_tts_coreml.contract import Sizes, Token
from moss_tts_coreml.converter.relations import declare_relations
from moss_tts_coreml.converter.wheels import pack_wheel

_DESCRIPTION = (
    "MOSS-TTS-Nano as Core ML graphs: streaming 48 kHz stereo speech, with voice cloning from a "
    "recording. The host tokenizes and samples. Clone only voices that you have permission to use. "
    "To try it with Python 3.11 to 3.13, in the bundle's folder: pip install -r "
    'requirements-runtime.txt && python run_coreml.py "Hello from Core ML." --output hello.wav'
)
_CREDIT = "MOSS-TTS-Nano and MOSS-Audio-Tokenizer-Nano by the OpenMOSS team, under Apache-2.0."
_FRONT = '''\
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
_FRONTS = {"run_coreml.py": "speak", "benchmark_coreml.py": "benchmark"}
_REQUIREMENTS = "requirements-runtime.txt"
_REQUIREMENTS_HEADER = f"""\
# What the scripts here need. From this folder, with Python 3.11 to 3.13:
#     pip install -r {_REQUIREMENTS}
# These packages are on no index, so install them together, by path. They name the other libraries
# by version ranges, since no one set of versions suits every Python.
"""
_RUNTIME = ("mlprogram", "bundle-spec", "coreml-model-kit", contract.NAME)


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
    draft.manifest["description"] = _DESCRIPTION
    _write_config(draft, sizes)
    _write_scripts(draft)
    is_compressed = draft.manifest["graphs"][contract.GLOBAL_DECODER]["compression"] != "none"
    changes = "with two of the graphs' weights rounded to fp16"
    if is_compressed:
        changes += " or compressed"
    write_apache_license(draft, _CREDIT, changes)
    declare_relations(draft, sizes, speech.vocab_size)


def _write_config(draft: Draft, sizes: Sizes) -> None:
    """The contracts come from the saved packages, so they cannot drift from them."""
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
    for name, command in _FRONTS.items():
        draft.write_text(name, _FRONT.format(command=command, requirements=_REQUIREMENTS))
    lines = [_REQUIREMENTS_HEADER]
    for name, wheel in map(pack_wheel, _RUNTIME):
        draft.path(f"wheels/{name}").write_bytes(wheel)
        lines.append(f"./wheels/{name}\n")
    draft.write_text(_REQUIREMENTS, "".join(lines))
