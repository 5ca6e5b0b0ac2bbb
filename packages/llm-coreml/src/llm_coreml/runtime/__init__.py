"""Chat with a bundle. Nothing here imports coremltools, torch or transformers."""
