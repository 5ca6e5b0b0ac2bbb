"""What a replay records about the machine that ran it."""

import logging
import platform
import subprocess
import sys

from mlprogram import uses_core_ml
from mlprogram.internal import import_coremltools

_log = logging.getLogger(__name__)

_DEVICES = {
    "MLCPUComputeDevice": "cpu",
    "MLGPUComputeDevice": "gpu",
    "MLNeuralEngineComputeDevice": "neural_engine",
}


def system() -> str:
    return f"macOS {platform.mac_ver()[0]}" if sys.platform == "darwin" else platform.system()


def chip() -> str:
    name = ""
    if sys.platform == "darwin":
        query = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
        name = subprocess.run(query, capture_output=True, text=True, check=False).stdout.strip()
    return name or platform.machine()


def devices() -> list[str]:
    """Those that Core ML can use. It takes any compute units, and runs on what there is."""
    if not uses_core_ml("auto"):
        return ["cpu"]
    try:
        found = import_coremltools().models.compute_device.MLComputeDevice.get_all_compute_devices()
    except Exception as error:  # before macOS 14; coremltools raises bare Exceptions
        _log.warning("Core ML does not list this Mac's devices, so only its CPU counts: %s", error)
        return ["cpu"]
    kinds = {type(device).__name__ for device in found}
    return [name for kind, name in _DEVICES.items() if kind in kinds]
