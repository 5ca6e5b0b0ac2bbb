"""The checkpoint that `build` converts by default, and an adapter for any."""

from dataclasses import replace

from coreml_model_kit.checkpoint import ADAPTER_FILES, LICENSE_FILES, Upstream
from llm_coreml import stand_in

CHECKPOINT = Upstream(
    repository="HuggingFaceTB/SmolLM2-135M-Instruct",
    revision="12fd25f77366fa6b3b4b768ec3050bf629380bac",
    files=(
        "*.json",
        "model*.safetensors",
        "*.jinja",
        "additional_chat_templates/*.jinja",
        *LICENSE_FILES,
    ),
    write_stand_in=stand_in.write_checkpoint,
)
# It has no default and no stand-in, so it is opened only with a location.
ADAPTER = replace(CHECKPOINT, role="adapter", files=ADAPTER_FILES)
