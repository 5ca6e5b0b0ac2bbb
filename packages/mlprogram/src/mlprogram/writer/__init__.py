"""The portable compiler, which writes a `.mlmodelc` on any machine, and the saving of a package.

Apple's compiler prints the program and copies the weights. Work for a chip happens on loading.

These forms have no sample of both a package and what Apple's compiler made of it:

- iOS 18's literals, states, several functions and compressed weights; ranges, enumerated shapes,
  optional inputs, images, branches, loops and lists. They follow Apple's text alone.
- A state beside a range, which follows a sample of each.
- `coremldata.bin` with several functions, which follows one model that the tests do not have.
- Negative zero, which is printed as C prints it, like every other number.
- In `metadata.json`, the names of BGR and 8-bit grey images, which follow their like.
"""
