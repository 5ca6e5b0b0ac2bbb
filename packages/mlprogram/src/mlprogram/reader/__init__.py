"""A `.mlpackage` as Python objects. Nothing here writes to it or imports coremltools."""
