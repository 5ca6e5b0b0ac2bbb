"""Speaks with a bundle. It takes its sizes from the bundle, and needs no torch."""
