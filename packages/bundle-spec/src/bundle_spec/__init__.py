"""The contract between a folder of Core ML packages and the app that downloads it."""

from bundle_spec.draft import Draft
from bundle_spec.errors import BundleError
from bundle_spec.probes import Probe
from bundle_spec.replay import replay
from bundle_spec.session import Session
from bundle_spec.validation import validate
from bundle_spec.writer import create, edit

__all__ = ["BundleError", "Draft", "Probe", "Session", "create", "edit", "replay", "validate"]
