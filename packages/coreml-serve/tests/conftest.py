import json
import shutil

import numpy as np
import pytest
import soundfile
from omnivoice_support import build as build_omnivoice, write_voice
from serve_support import Gate, serving

import gemma_ru_coreml
import llm_coreml
import moss_tts_coreml

TEMPLATE = (
    "{% for t in tools or [] %}[tool {{ t.function.name }}]{% endfor %}"
    "{% if enable_thinking is defined %}[think {{ enable_thinking }}]{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }}"
    "{% for c in m.tool_calls %}{% if tools %}<tool_call>{{ c.function | tojson }}"
    "{% else %}[{{ c.function.arguments.values() | join }}]{% endif %}{% endfor %}"
    "<|im_end|>|{% endfor %}"
)


@pytest.fixture(scope="session")
def bundles(tmp_path_factory):
    """A stand-in of each kind, and `scripted`, which is described in `serve_scripted`."""
    root = tmp_path_factory.mktemp("served")
    llm_coreml.build(root / "llm", stand_in=True, context=[128, 512], prefill_length=32)
    gemma_ru_coreml.build(root / "gemma", stand_in=True, context=128, prefill_length=16)
    moss_tts_coreml.build(root / "moss", stand_in=True)
    for frames, name in enumerate(("f1", "m1", "Майя"), 20):
        write_voice(root / "voices", name, frames)
    build_omnivoice(root / "omni", stand_in=True, buckets=[32], voices=root / "voices")
    write_voice(root / "more", "rita", 24)
    soundfile.write(root / "ana.wav", np.random.default_rng(0).uniform(-0.5, 0.5, 12000), 48000)

    scripted = shutil.copytree(root / "llm", root / "scripted")
    (scripted / "tokenizer/chat_template.jinja").write_text(TEMPLATE)
    manifest = json.loads((scripted / "bundle.json").read_bytes())
    manifest["tools"]["a-scripted"] = "1"
    (scripted / "bundle.json").write_text(json.dumps(manifest))
    return root


@pytest.fixture(scope="session")
def server(bundles, tmp_path_factory):
    models = [bundles / name for name in ("llm", "gemma", "moss", "omni", "scripted")]
    voices = [f"--voice=ana={bundles}/ana.wav", f"--voice=rita={bundles}/more/rita.json"]
    options = ["--max-loaded=5", "--allow-origin=moz-extension://*"]
    with serving(tmp_path_factory.mktemp("server"), *models, *voices, *options) as running:
        yield running


@pytest.fixture
def gate(bundles):
    return Gate(bundles / "scripted")
