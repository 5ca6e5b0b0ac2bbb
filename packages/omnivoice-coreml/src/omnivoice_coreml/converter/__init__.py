"""From a checkpoint to the packages and files of the bundle. Needs the `build` extra."""
