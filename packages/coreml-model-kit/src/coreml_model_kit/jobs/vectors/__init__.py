"""Test vectors: inputs and results of the steps that an app does around the graphs."""
