"""A `.mlpackage`: a folder that holds a protobuf and its weights."""
