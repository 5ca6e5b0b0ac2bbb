"""From checkpoint tensors to a saved package. Needs the `build` extra."""
