"""What the model packages share. Internal: nothing here is stable, and nothing knows a model."""
