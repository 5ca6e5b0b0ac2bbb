"""From a GPT-2 checkpoint to the packages and files of the bundle."""
