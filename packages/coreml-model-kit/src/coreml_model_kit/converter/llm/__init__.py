"""The parts of a chunked language model that do not depend on its architecture."""
