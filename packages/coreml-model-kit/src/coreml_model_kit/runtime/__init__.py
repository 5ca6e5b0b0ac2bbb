"""What runtimes share. Nothing here imports coremltools, torch or transformers."""
