"""Where the lint's rules and the engine's faults were published."""

COREMLTOOLS = "https://github.com/apple/coremltools"
FLEXIBLE_INPUTS = "https://apple.github.io/coremltools/docs-guides/source/flexible-inputs.html"
TYPED_EXECUTION = "https://apple.github.io/coremltools/docs-guides/source/typed-execution.html"
MODEL_UTILITIES = "https://apple.github.io/coremltools/docs-guides/source/mlmodel-utilities.html"
OPTIMIZATION = "https://apple.github.io/coremltools/docs-guides/source/opt-overview.html"
COREAI_MODELS = "https://github.com/apple/coreai-models"
ANE_TRANSFORMERS = "https://github.com/apple/ml-ane-transformers"
ANE_GUIDE = "https://github.com/sbryngelson/ane-guide"
M4_STUDY = "https://github.com/751K/Apple-Neural-Engine-Microarchitecture-Study-M6"
COREML_LLM = "https://github.com/john-rocky/CoreML-LLM"
COREMLIT = "https://github.com/findit-studio/coremlit"
STABLEHLO = "https://github.com/kasper0406/stablehlo-coreml/pull/89"
OMNIVOICE = "https://huggingface.co/itsmechico/omnivoice-coreml-ane"
GEMMA_CHAT = "https://github.com/kasper0406/gemma-coreml-chat"
ANEMLL_QWEN = "https://github.com/slimwangyue/Anemll/blob/4490675/scripts_qwen3_5/export.py"
ANEMLL_FORGE = "https://github.com/Anemll/anemll-forge"
KOKORO = "https://github.com/hexgrad/kokoro/pull/353"
INKEAR = "https://github.com/gabfssilva/inkear"


def coremltools_issue(number: int) -> str:
    return f"{COREMLTOOLS}/issues/{number}"
