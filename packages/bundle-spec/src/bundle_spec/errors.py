"""Errors about bundles and the files that people give to commands."""

from mlprogram import Error


class BundleError(Error):
    """A bundle cannot be found, read or written."""


class BundleChangedError(BundleError):
    """A file is not of the build that was opened."""


class HubError(BundleError):
    """The Hub refused a request, or did not answer.

    `retry_after` is the least wait in seconds, or None if waiting would not help.
    """

    def __init__(
        self, message: str, *, status: int | None = None, retry_after: float | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after


class FileError(Error):
    """A file cannot be read as the text or JSON that it should be."""
