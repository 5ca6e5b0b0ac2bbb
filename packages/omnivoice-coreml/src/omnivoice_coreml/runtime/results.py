"""What the pipeline returns. The other speech model returns the same."""

from coreml_model_kit.runtime import Chunk as Chunk
from coreml_model_kit.runtime import Report as Report
from coreml_model_kit.runtime import Speech as Speech
