"""Errors about bundles and the files that people give to commands."""

from mlprogram import Error


class BundleError(Error):
    """A bundle cannot be found, read or written."""


class HubError(BundleError):
    """The Hub refused a request, or did not answer."""


class FileError(Error):
    """A file cannot be read as the text or JSON that it should be."""
