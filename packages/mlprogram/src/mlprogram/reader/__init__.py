"""Either format as Python objects. Nothing here writes to it or imports coremltools."""
