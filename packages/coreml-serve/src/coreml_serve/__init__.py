"""Serves Core ML bundles to Ollama, OpenAI and LanguageTool clients. It has no Python API."""
