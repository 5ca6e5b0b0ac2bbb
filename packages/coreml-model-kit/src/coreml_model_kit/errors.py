"""Errors that every model package raises."""

from mlprogram import Error


class CheckpointError(Error):
    """A checkpoint cannot be found or read, or is not of the model that was expected."""


class InstallError(Error):
    """Something that the job needs is not installed."""
