"""The portable compiler, which writes a `.mlmodelc` on any machine, and the saving of a package.

Apple's compiler prints the program and copies the weights. Work for a chip happens on loading.
"""
