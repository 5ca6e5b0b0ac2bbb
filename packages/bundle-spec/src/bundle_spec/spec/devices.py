"""Whether the machine of a replay had what the replay asked for."""

from bundle_spec.spec.manifest import Replay

_NAMES = {"neural_engine": "Neural Engine", "gpu": "GPU"}
_NEEDS = {
    "all": {"gpu", "neural_engine"},
    "cpuAndGPU": {"gpu"},
    "cpuAndNeuralEngine": {"neural_engine"},
    "cpuOnly": set(),
}


def missing_devices(run: Replay) -> list[str]:
    """The devices that a replay asked for and its machine lacks. Core ML silently uses the CPU."""
    if run["engine"] != "coreml":
        return []
    # Spec 1.0 recorded no devices, so there the chip's name is all that can tell.
    has_no_neural_engine = "(Virtual)" in run["chip"] or "Intel" in run["chip"]
    present = run.get("devices", ["gpu"] if has_no_neural_engine else list(_NAMES))
    needed = {device for units in run["compute_units"].values() for device in _NEEDS[units]}
    return [name for device, name in _NAMES.items() if device in needed and device not in present]


def lacking(run: Replay) -> str:
    """Such as ", with no Neural Engine", to put after the name of a replay's machine."""
    return f", with no {' or '.join(missing)}" if (missing := missing_devices(run)) else ""
