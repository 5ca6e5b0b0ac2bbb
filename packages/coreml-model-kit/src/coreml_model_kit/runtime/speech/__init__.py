"""What the speech models' runtimes share."""
