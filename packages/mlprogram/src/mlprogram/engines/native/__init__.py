"""The `native` engine: the `numpy` engine's results, from kernels in C.

A function is recorded as a tape, a list of kernel calls, for each set of input shapes. NumPy runs
an op that has no kernel, and a whole function that has loops or whose shapes depend on its values.
It also repeats a call that the kernels refuse, so that both engines refuse in the same words.
"""
