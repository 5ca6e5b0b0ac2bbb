"""Uploading a bundle, once it has passed every gate."""
