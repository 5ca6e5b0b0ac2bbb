"""A function, for one set of input shapes, as a list of instructions that the kernels play."""
