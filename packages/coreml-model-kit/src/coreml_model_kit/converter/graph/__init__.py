"""Writing a graph in the MIL Builder, and saving it."""

from coreml_model_kit.converter.graph import layers as layers
