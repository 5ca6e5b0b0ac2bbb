"""The checkpoint that `build` converts and `verify` compares with, and an adapter for it."""

from dataclasses import replace

from coreml_model_kit.checkpoint import ADAPTER_FILES, STAND_IN, Checkpoint, Upstream
from gemma_ru_coreml import stand_in
from gemma_ru_coreml.contract import ADAPTER_PROMPT

CHECKPOINT = Upstream(
    repository="google/gemma-4-E2B-it",
    revision="9dbdf8a839e4e9e0eb56ed80cc8886661d3817cf",
    files=("*.json", "chat_template.jinja", "model*.safetensors"),
    write_stand_in=stand_in.write_checkpoint,
)
# It has no default and no stand-in, so it is opened only with a location.
ADAPTER = replace(CHECKPOINT, role="adapter", files=(*ADAPTER_FILES, ADAPTER_PROMPT))

# Greedy decoding by the real weights in fp32, in upstream's ids, as recorded in
# https://github.com/ohdearquant/lattice (fixtures/gemma4/stage5/e2e_golden.json).
GOLDEN_TEXT = "The capital of France is Paris."
GOLDEN_PROMPT = (2, 818, 5279, 529, 7001, 563)
GOLDEN_ANSWER = (9079, 236761, 106)

_WEIGHT_BYTES = 10_246_621_918


def is_pinned(checkpoint: Checkpoint) -> bool:
    """Whether this is upstream's own file. A fine-tune is saved with fewer tensors."""
    if "revision" in checkpoint.source:
        return checkpoint.source["revision"] == CHECKPOINT.revision
    weights = checkpoint.folder / "model.safetensors"
    return weights.is_file() and weights.stat().st_size == _WEIGHT_BYTES


def is_base_model(location: str) -> bool:
    """Any other checkpoint may be a whole fine-tuned model."""
    return location in (CHECKPOINT.repository, STAND_IN)
