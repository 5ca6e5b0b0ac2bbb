"""Faults that people have met on devices, each rebuilt by Apple's torch route and by our layer.

Each is caught, by the lint or under `numpy-fp16`, and its near miss is not.
"""

import warnings

import numpy as np
import pytest

import mlprogram
from coreml_model_kit.converter.graph import layers
from coreml_model_kit.converter.graph.builder import ct, scope
from coreml_model_kit.converter.graph.package import Function, Input, Range, save_package
from coreml_model_kit.converter.graph.tensor import op
from mlprogram.reader.mlpackage.package import Package

torch = pytest.importorskip("torch")
WEIGHT = np.random.default_rng(0).normal(size=(32, 32)).astype(np.float16) / 8


class TorchRoute:
    """`ct.convert` on a traced module, with its default passes and precision."""

    def __init__(self, path):
        self.path = path

    def save(self, forward, inputs, state=None, **submodules):
        module = type("Module", (torch.nn.Module,), {"forward": forward})().eval()
        for name, submodule in submodules.items():
            module.add_module(name, submodule)
        states = []
        if state:
            module.register_buffer("memory", torch.zeros(state))
            states = [ct.StateType(ct.TensorType(shape=state), name="memory")]
        declared = [ct.TensorType(name, shape, np.float16) for name, shape in inputs.items()]
        examples = tuple(torch.ones(*each.shape.default) for each in declared)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            ct.convert(
                torch.jit.trace(module, examples, check_trace=False),
                inputs=declared,
                outputs=[ct.TensorType("y")],
                states=states,
                minimum_deployment_target=ct.target.iOS18,
                skip_model_load=True,
            ).save(str(self.path))
        return self.path

    def accumulator(self, width, *, returns_it=False):
        def forward(module, x):
            y = module.memory + x
            module.memory[:] = y
            return y if returns_it else module.memory * 2

        return self.save(forward, {"x": (1, width)}, (1, width))

    def attention(self, *, flexible):
        def forward(module, x, mask):
            module.memory[:] = module.memory + module.key(x).mean(0)
            return torch.softmax(x @ module.memory.T + mask, -1) @ module.memory

        length = ct.RangeDim(1, 8, default=4) if flexible else 4
        inputs = {"x": (length, 32), "mask": (length, 8)}
        return self.save(forward, inputs, (8, 32), key=torch.nn.Linear(32, 32))

    def log_softmax(self, *, safe):
        def forward(module, x):
            if not safe:
                return torch.log_softmax(x, -1)
            z = x - x.amax(-1, keepdim=True)
            return z - z.exp().sum(-1, keepdim=True).log()

        return self.save(forward, {"x": (1, 8)})

    def log_sum_exp(self, *, safe):
        def forward(module, x):
            if not safe:
                return torch.logsumexp(x, -1, keepdim=True)
            peak = x.amax(-1, keepdim=True)
            return peak + (x - peak).exp().sum(-1, keepdim=True).log()

        return self.save(forward, {"x": (1, 32)})

    def rms_norm(self, *, safe):
        def forward(module, x):
            epsilon = 1e-6
            if safe:
                peak = x.abs().amax(-1, keepdim=True).clamp(min=1)
                x, epsilon = x / peak, epsilon / peak / peak
            return module.head(x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + epsilon))

        head = torch.nn.Linear(32, 32, bias=False)
        head.weight.data = torch.from_numpy(WEIGHT).float()
        return self.save(forward, {"x": (1, 32)}, head=head)

    def two_inputs(self, a, b):
        shapes = {
            name: ct.EnumeratedShapes(listed) if len(listed) > 1 else listed[0]
            for name, listed in (("a", a), ("b", b))
        }
        return self.save(lambda module, a, b: torch.cat([a, b], -1), shapes)


class LayerRoute:
    """This package's layer over the MIL Builder."""

    def __init__(self, path):
        self.path = path

    def save(self, forward, inputs, state=None):
        function = Function(
            inputs={name: Input("fp16", shape) for name, shape in inputs.items()},
            states={"memory": state} if state else {},
            forward=lambda tensors, states: {"y": forward(**tensors, **states)},
        )
        save_package(self.path, function)
        return self.path

    def accumulator(self, width, *, returns_it=False):
        def forward(x, memory):
            y = memory.read() + x
            written = memory.write(memory.read().updated(..., y))
            return y if returns_it else written * 2

        return self.save(forward, {"x": (1, width)}, (1, width))

    def attention(self, *, flexible):
        def forward(x, mask, memory):
            keys = memory.write(memory.read() + layers.linear(x, WEIGHT).mean(0))
            return layers.attention(x, keys, keys, mask, scale=1)

        length = Range(1, 8) if flexible else 4
        return self.save(forward, {"x": (length, 32), "mask": (length, 8)}, (8, 32))

    def log_softmax(self, *, safe):
        def forward(x):
            if not safe:
                return op("log", x=op("softmax", x=x))
            z = x - x.max(-1)
            return z - op("log", x=op("exp", x=z).sum(-1))

        return self.save(forward, {"x": (1, 8)})

    def log_sum_exp(self, *, safe):
        def forward(x):
            if not safe:
                return op("reduce_log_sum_exp", x=x, axes=[-1], keep_dims=True)
            peak = x.max(-1)
            return peak + op("log", x=op("exp", x=x - peak).sum(-1))

        return self.save(forward, {"x": (1, 32)})

    def rms_norm(self, *, safe):
        def forward(x):
            with scope("head"):
                if safe:
                    return layers.linear(layers.rms_norm(x, None, 1e-6), WEIGHT)
                return layers.linear(x * op("rsqrt", x=(x * x).mean(-1) + 1e-6), WEIGHT)

        return self.save(forward, {"x": (1, 32)})

    def two_inputs(self, a, b):
        """The layer has ranges only, so the lists are put into the saved description."""
        shapes = {"a": (1, Range(1, 8)), "b": (1, Range(1, 8))}
        package = Package(self.save(lambda a, b: op("concat", values=[a, b], axis=-1), shapes))
        for feature, listed in zip(package.spec.description.input, (a, b), strict=True):
            feature.type.multiArrayType.shape[:] = listed[0]
            for shape in listed:
                feature.type.multiArrayType.enumeratedShapes.shapes.add(shape=shape)
        package.model_file.write_bytes(package.spec.SerializeToString())
        return self.path


@pytest.fixture(params=[TorchRoute, LayerRoute])
def routes(request, tmp_path):
    """One for the reported package, and one for its near miss."""
    return [request.param(tmp_path / f"{name}.mlpackage") for name in ("reported", "near")]


def broken(path, neural_engine=True):
    """Every write by torch's route has the note on updates in place."""
    findings = mlprogram.lint(path, neural_engine=neural_engine)
    return {finding.rule for finding in findings} - {"state-in-place-write"}


def run(path, x):
    trace = mlprogram.Trace()
    y = mlprogram.load(path, trace=trace).predict({"x": np.array([x], np.float32)})["y"]
    return y[0], trace.faults


def test_a_state_270_wide(routes):
    """https://github.com/apple/coremltools/issues/2631"""
    reported, near = routes[0].accumulator(270), routes[1].accumulator(256)
    assert broken(reported) == {"ane-state-width"}
    assert not broken(reported, neural_engine=False)  # it ran on the CPU and the GPU
    assert broken(near) == set()


def test_stateful_attention_with_ranges(routes):
    """https://github.com/apple/coremltools/issues/2325"""
    reported, near = routes[0].attention(flexible=True), routes[1].attention(flexible=False)
    assert broken(reported) == {"ane-state-with-range", "ane-range-shape"}
    assert mlprogram.assess(reported).functions["main"].share == 0
    assert broken(near) == set()


def test_log_softmax_of_one_large_logit(routes):
    """https://github.com/apple/coremltools/issues/2728"""
    reported, near = routes[0].log_softmax(safe=False), routes[1].log_softmax(safe=True)
    logits = [50] + [0] * 7
    assert broken(reported) == {"fp16-log-softmax"}
    assert [fault.rule for fault in run(reported, logits)[1]] == ["fp16-log-of-zero"]
    assert run(reported, [15] + [0] * 7)[1] == []

    y, faults = run(near, logits)
    assert (broken(near), faults, y.tolist()) == (set(), [], [0] + [-50] * 7)


def test_log_sum_exp_of_32_eights(routes):
    """https://github.com/apple/coremltools/issues/2690"""
    reported, near = routes[0].log_sum_exp(safe=False), routes[1].log_sum_exp(safe=True)
    assert broken(reported) == {"ane-log-sum-exp"}
    assert [fault.rule for fault in run(reported, [8] * 32)[1]] == ["ane-log-sum-exp-range"]
    assert run(reported, [7.5] * 32)[1] == []

    y, faults = run(near, [8] * 32)
    assert (broken(near), faults) == (set(), [])
    assert y == pytest.approx(8 + np.log(32), abs=0.01)


def test_rms_norm_of_a_row_with_300(routes):
    """The symptom of https://github.com/pytorch/executorch/issues/15833"""
    reported, near = routes[0].rms_norm(safe=False), routes[1].rms_norm(safe=True)
    row = np.array([300.0] + [1] * 31)
    assert broken(reported) == {"fp16-unscaled-norm"}
    (fault,) = run(reported, row)[1]
    assert (fault.rule, fault.found.split()[0]) == ("fp16-overflow", "90000")
    assert fault.layer in ("head", "before head")
    assert run(reported, [255] + [1] * 31)[1] == []

    y, faults = run(near, row)
    assert (broken(near), faults) == (set(), [])
    np.testing.assert_allclose(y, WEIGHT @ row / np.sqrt(np.mean(row**2)), atol=5e-3)


def test_returning_what_is_written_to_a_state(routes):
    """https://github.com/apple/coremltools/pull/2713"""
    reported, near = routes[0].accumulator(32, returns_it=True), routes[1].accumulator(32)
    assert broken(reported) == {"load-state-output", "state-unread-write"}
    assert not broken(near)


def test_listed_shapes_of_two_inputs_pair_by_index(routes):
    """https://github.com/apple/coremltools/issues/2271"""
    reported = routes[0].two_inputs([(1, 2), (1, 4)], [(1, 3), (1, 6)])
    near = routes[1].two_inputs([(1, 2), (1, 4)], [(1, 6)])
    crossed = {"a": np.ones((1, 2)), "b": np.ones((1, 6))}
    assert broken(reported) == {"load-enumerated-pairing"}
    model = mlprogram.load(reported, engine="numpy-fp16")
    with pytest.raises(mlprogram.InputError, match="pair up"):
        model.predict(crossed)
    assert model.predict(crossed | {"a": np.ones((1, 4))})["y"].shape == (1, 10)

    assert broken(near) == set()
    assert mlprogram.load(near, engine="numpy-fp16").predict(crossed)["y"].shape == (1, 8)
