"""The `native` engine: the `numpy` engine's results, from kernels in C.

A function is recorded as a tape, a list of kernel calls, for each set of input shapes. NumPy runs
an op that has no kernel, and a whole function that has loops or whose shapes depend on its values.
It also repeats a call that the kernels refuse, so that both engines refuse in the same words.

Weights are read in place if they are fp16, 4- or 8-bit integers with a scale for each row, or
palettes. Any other form is widened once. States stay in fp16 and are written in place, so a graph
runs fastest if it writes only its new rows, with `slice_update`.
"""
