"""Core ML itself. macOS only."""
