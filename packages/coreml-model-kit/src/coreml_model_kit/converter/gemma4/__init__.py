"""Gemma 4, which is both the proofreader and a family of chat models."""
