"""Doubles of Xcode's compiler and of Core ML's compute plan, on top of `fake_mac`.

They show that our calls are well formed and their answers rightly read, and nothing about a device.
"""

import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

from mlprogram.reader.mlpackage.package import Package
from mlprogram.toolchain import import_coremltools


class FakeXcode:
    """`targets` lists what was compiled for. It refuses a package once `successes` are used up."""

    def __init__(self, monkeypatch, mac):
        self.mac, self.installed, self.successes, self.targets = mac, True, sys.maxsize, []
        monkeypatch.setattr("mlprogram.engines.coreml.compiler.subprocess", self)

    def run(self, command, **options):
        def exits(code, error=""):
            return subprocess.CompletedProcess(command, code, "", error)

        match command:
            case ["xcrun", "--find", "coremlcompiler"]:
                return exits(0 if self.installed else 72)
            case [
                "xcrun", "coremlcompiler", "compile", source, folder,
                "--platform", platform, "--deployment-target", version,
            ]:  # fmt: skip
                if len(self.targets) >= self.successes:
                    return exits(1, "coremlc: error: Failed to parse\nthe model specification.")
                self.targets.append((platform, version))
                shutil.move(self.mac.compile(source), Path(folder, f"{Path(source).stem}.mlmodelc"))
                return exits(0)
        raise AssertionError(command)


class FakePlanner:
    """Plans a `linear` on the best device allowed, at nine times the cost of other ops on the CPU.

    Like Core ML when it is given no function's name, it plans only the default function.
    coremltools' own `MLComputePlan`, structure and device classes carry the answers.
    """

    def __init__(self, monkeypatch):
        self.estimates, self.error = True, None
        models = import_coremltools().models
        self._api, self._devices = models.compute_plan, models.compute_device
        monkeypatch.setattr(self._api, "_MLModelProxy", self)
        monkeypatch.setattr(self._api, "_MLComputePlanProxy", SimpleNamespace)

    def get_compute_plan(self, path, units):
        if self.error or not path.endswith(".mlmodelc"):
            raise RuntimeError(self.error or "Compile the model first")
        api, package = self._api, Package(path)
        functions = {
            name: api.MLModelStructureProgramFunction([], self._block(package.function(name).body))
            for name in package.description.functions
        }
        structure = api.MLModelStructure(None, api.MLModelStructureProgram(functions), None)
        best = {"CPU_ONLY": "CPU", "CPU_AND_GPU": "GPU"}.get(units, "NeuralEngine")

        planned = functions[package.description.default_function].block.operations

        def usage(operation):
            if operation.operator_name == "const" or not any(operation is op for op in planned):
                return None
            kinds = [best, "CPU"] if operation.operator_name == "ios18.linear" else ["CPU"]
            devices = [object.__new__(getattr(self._devices, f"ML{k}ComputeDevice")) for k in kinds]
            return api.MLComputePlanDeviceUsage(devices[0], devices)

        def cost(operation):
            weight = 0.09 if operation.operator_name == "ios18.linear" else 0.01
            return api.MLComputePlanCost(weight) if self.estimates else None

        return api.MLComputePlan(
            SimpleNamespace(
                model_structure=structure,
                get_compute_device_usage_for_mlprogram_operation=usage,
                get_estimated_cost_for_mlprogram_operation=cost,
            )
        )

    def _block(self, block):
        api = self._api
        operations = [
            api.MLModelStructureProgramOperation(
                {},
                "const" if op.type == "const" else f"ios18.{op.type}",
                [api.MLModelStructureProgramNamedValueType(each.name, None) for each in op.outputs],
                [],
                None,
            )
            for op in block.ops
        ]
        return api.MLModelStructureProgramBlock([], operations, list(block.outputs))
