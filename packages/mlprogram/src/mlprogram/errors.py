"""The errors that a user can act on. Anything else that escapes is a bug."""


class Error(Exception):
    """The root. A message names the file, what was expected and found, and what to do."""


class PackageError(Error):
    """A package is missing or damaged."""


class UnsupportedError(Error):
    """A sound package, or a request, that this engine or this machine cannot serve."""


class InputError(Error):
    """A call that Core ML would refuse."""


class NotFiniteError(Error):
    """A model gave NaN or infinity where a result depends on it."""


def damaged(where: object, what: str) -> PackageError:
    return PackageError(f"{where}: {what}. Download or build the package again.")


def not_a_program(where: object, kind: str) -> UnsupportedError:
    return UnsupportedError(
        f"{where}: expected an ML Program, found a model of type {kind}. "
        'Convert it with convert_to="mlprogram".'
    )
