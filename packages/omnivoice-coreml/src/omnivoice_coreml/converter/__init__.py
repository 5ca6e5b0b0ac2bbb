"""From a checkpoint to graphs and documents. Needs the `build` extra."""
