"""Defaults that the jobs share with the command lines, which import a job only to run it."""

FIRST_VERSION = "1.0.0"
DEFAULT_WHISPER = "openai/whisper-tiny"
