"""The portable compiler: a package as a `.mlmodelc`, on any machine.

Apple's compiler prints the program and copies the weights. Work for a chip happens on loading.
"""
