"""From a Gemma 4 checkpoint to the packages and files of the bundle."""
