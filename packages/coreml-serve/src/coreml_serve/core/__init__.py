"""The models that are served, and their processes. Nothing here knows a protocol."""
