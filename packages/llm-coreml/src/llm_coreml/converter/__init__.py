"""From a checkpoint to packages, tables and the files that an app reads."""
