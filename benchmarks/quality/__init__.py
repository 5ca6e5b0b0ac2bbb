"""How close compressed models stay to upstream: our saved packages, beside llama-quantize's files.

Nothing here is timed in rounds. Each bundle, file and figure is kept in the workspace, and reused.
"""
