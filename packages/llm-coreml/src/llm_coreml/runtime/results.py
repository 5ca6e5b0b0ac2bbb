"""What the pipeline returns."""

from coreml_model_kit.runtime import ChatReply, ToolCall as ToolCall

Reply = ChatReply
