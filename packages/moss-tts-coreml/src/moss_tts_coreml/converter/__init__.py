"""From the two checkpoints to the packages and files of the bundle."""
