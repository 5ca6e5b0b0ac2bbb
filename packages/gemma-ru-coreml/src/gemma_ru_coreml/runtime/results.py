"""What the pipeline returns in common with any chat model."""

from coreml_model_kit.runtime import Reply as Reply
