"""Text to speech, from a bundle. It takes every size from the bundle, and needs no torch."""
