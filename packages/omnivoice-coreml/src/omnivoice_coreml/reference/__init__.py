"""Upstream's model and codec, run by transformers in fp32. Needs the `verify` extra."""
