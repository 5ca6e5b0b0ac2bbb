"""Comparing a bundle with upstream, and recording the result."""
