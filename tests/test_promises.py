"""A pass is a promise: each model's verified stand-in is broken in turn, and a check says so."""

import importlib
import json
import random
import re
import shutil
from contextlib import contextmanager
from functools import cache

import numpy as np
import pytest
from bundle_edits import load, model_spec, put, rules
from cache_faults import FAULTS, break_cache

import bundle_spec
import mlprogram
from bundle_spec import Session, diff, init, replay
from bundle_spec.checks.validate.graphs import check_formats, check_models
from bundle_spec.checks.validate.subject import Subject
from bundle_spec.spec.digests import is_verified
from bundle_spec.spec.manifest import model_folder
from mlprogram.engines.base import Model

BUILDS = {
    "zenz": {"context": 32, "only": "stateful-fp16"},
    "gemma_ru": {"context": 64, "prefill_length": 8, "prefill_chunks": "stateful"},
    "llm": {"context": 128},
    "moss_tts": {},
    "omnivoice": {"buckets": [32]},
}
CHECKS = {"zenz": {"positions": 64}, "gemma_ru": {"positions": 8}, "llm": {"positions": 8}}
STATEFUL = ["zenz", "gemma_ru", "llm", "moss_tts"]
# No app computes anything from these.
INERT = r"LICENSE.*|NOTICE|.*\.md|schemas/.*|.*\.mlmodelc/(metadata\.json|analytics/.*)"


def verify(model, root):
    package = importlib.import_module(f"{model}_coreml")
    return package.verify(root, engine="numpy", **CHECKS.get(model, {}))


@pytest.fixture(scope="module")
def verified(tmp_path_factory):
    @cache
    def build(model):
        out = tmp_path_factory.mktemp(model) / "bundle"
        root = importlib.import_module(f"{model}_coreml").build(out, stand_in=True, **BUILDS[model])
        assert verify(model, root).passed
        return root

    return build


@pytest.fixture
def root(verified, model, tmp_path):
    return shutil.copytree(verified(model), tmp_path / "bundle")


@contextmanager
def restoring(root, *paths):
    saved = {root / path: (root / path).read_bytes() for path in (*paths, "bundle.json")}
    yield
    for path, data in saved.items():
        path.write_bytes(data)


def replayed(root, graph=None, function=None):
    """What a replay finds, in the first probe that calls this function of `graph`."""

    def is_wanted(call):
        return call["graph"] == graph and function in (None, call.get("function", function))

    session = Session(root, engine="numpy")
    session.manifest["probes"] = [
        path
        for path in session.manifest["probes"]
        if graph is None or any(map(is_wanted, load(root, path)["calls"]))
    ][: 1 if graph else None]
    return replay(session)


@pytest.mark.parametrize("model", BUILDS)
def test_a_sound_bundle_passes_in_fp32_and_in_fp16_and_init_leaves_it_verified(root):
    assert replay(Session(root)) == []
    assert is_verified(init(root, version="2.0.0"))


def leaves(value, pointer=""):
    if not isinstance(value, dict | list):
        yield pointer, value
        return
    for key, each in value.items() if isinstance(value, dict) else enumerate(value):
        yield from leaves(each, f"{pointer}/{str(key).replace('/', '~1')}")


def mutate(root, path, generator):
    """Another value, sign or op, in a file that stays well formed."""
    file, data = root / path, (root / path).read_bytes()
    if path.endswith(".json"):
        values = [e for e in leaves(json.loads(data)) if e[1] is not None and "~0" not in e[0]]
        pointer, value = generator.choice([e for e in values if type(e[1]) is int] or values)
        put(root, pointer, value + "x" if isinstance(value, str) else value + 1, path)
    elif path.endswith(".mlmodel"):
        with model_spec(root / model_folder(path)) as spec:
            function = generator.choice(sorted(spec.mlProgram.functions))
            (block,) = spec.mlProgram.functions[function].block_specializations.values()
            ops = [op for op in block.operations if op.type in ("add", "mul")]
            if ops:
                generator.choice(ops).type = "sub"
            else:
                block.outputs[0] = block.operations[-2].outputs[0].name
    elif path.endswith(".mil"):
        match = generator.choice(list(re.finditer(rb"= (add|mul|linear|conv)\(", data)))
        file.write_bytes(data[: match.start(1)] + b"sub" + data[match.end(1) :])
    elif path.endswith("coremldata.bin"):
        graphs = load(root)["graphs"].values()
        (graph,) = (each for each in graphs if model_folder(path) in each["formats"].values())
        name = min(graph["functions"][graph["default_function"]]["outputs"]).encode()
        file.write_bytes(data.replace(name, name[::-1]))
    elif path.endswith(".npy"):
        np.save(file, np.roll(np.load(file), 1, axis=0))
    elif path.endswith("weight.bin"):  # the first weight's first value, after two headers
        file.write_bytes(data[:129] + bytes([data[129] ^ 0x80]) + data[130:])
    elif path.endswith(".bin"):
        file.write_bytes(data[4:] + data[:4])
    else:
        at = generator.choice([i for i, byte in enumerate(data) if chr(byte) in "abcdefgh"])
        file.write_bytes(data[:at] + b"z" + data[at + 1 :])
    assert file.read_bytes() != data, path


def is_caught(root, path):
    try:
        manifest = init(root)
    except mlprogram.Error:
        return True
    if not is_verified(manifest):
        return True
    # A compiled model answers to its package. Only that part of `validate` runs, to save time.
    graphs = manifest["graphs"].items()
    manifest["graphs"] = {k: g for k, g in graphs if model_folder(path) in g["formats"].values()}
    subject = Subject(root, manifest)
    findings = [*check_models(subject), *check_formats(subject)]
    return bool(rules(findings, "error") - {"graph-undeclared", "graph-none"})


@pytest.mark.parametrize("model", BUILDS)
def test_no_file_can_change_and_leave_every_check_passing(root, model):
    paths = [path for path in load(root)["files"] if not re.fullmatch(INERT, path)]
    missed = []
    for path in paths:
        with restoring(root, path):
            mutate(root, path, random.Random(path))
            missed += [path] * (not is_caught(root, path))
    assert (missed, len(paths) > 10) == ([], True)
    compiled = [path for path in paths if path.endswith(".mil")]
    assert not is_caught(root, (compiled or paths)[0])  # now that it is whole again


@pytest.mark.parametrize("model", ["gemma_ru", "llm"])
def test_a_replay_alone_notices_a_shifted_table_its_scales_or_a_rope_row(root):
    config, declared = load(root, "model_config.json"), load(root)["sidecars"]
    tables = [path for table in config["embeddings"].values() for path in table.values()]
    for path in [*tables, *config["rope"].values()]:
        with restoring(root, path):
            if path.endswith(".npy"):
                rows = np.load(root / path)
                rows[5] = rows[4]
                np.save(root / path, rows)
            else:
                rows = np.fromfile(root / path, declared[path]["dtype"])
                np.roll(rows.reshape(declared[path]["shape"]), 1, axis=0).tofile(root / path)
            put(root, "/probes", lambda paths: paths[:1])
            assert rules(replayed(root)) == {"probe-sidecar"}, path


@pytest.mark.parametrize("model", ["gemma_ru", "llm"])
@pytest.mark.parametrize("key", ["stop_token_ids", "start"])
def test_wrong_ids_in_the_config_are_named_and_cannot_be_verified(verified, root, model, key):
    if key == "start":
        key = "bos_token_id" if model == "gemma_ru" else "prefix_token_ids"
    put(root, f"/{key}", 200 if key == "bos_token_id" else [200], "model_config.json")
    assert not is_verified(init(root))
    (finding,) = diff(verified(model), root).findings
    assert (finding.where, "200" in finding.found) == (f"model_config.json#/{key}", True)
    failed = [row["subject"] for row in verify(model, root).comparisons if not row["passed"]]
    assert failed == ["config"]


@pytest.mark.parametrize("model", ["llm"])
def test_a_template_put_beside_the_tokenizer_counts_and_a_note_elsewhere_does_not(root):
    (root / "notes.txt").write_text("mine")
    assert is_verified(init(root))
    (root / "tokenizer/chat_template.json").write_text('{"chat_template": "other"}')
    assert not is_verified(init(root))


@pytest.mark.parametrize("model", ["omnivoice"])
def test_voice_commands_keep_it_verified_but_hide_no_edit_by_hand(root, run_cli, monkeypatch):
    monkeypatch.setattr("omnivoice_coreml.voices.DESIGN_STEPS", 1)
    app = importlib.import_module("omnivoice_coreml.cli").app
    add = ("voice", "add", root, "ada", "--instruct", "female", "--text", "Hi.", "--publish")
    assert run_cli(app, *add).code == 0
    assert is_verified(init(root))
    with restoring(root, "voices/ada.json"):
        mutate(root, "voices/ada.json", random.Random(0))
        assert not is_verified(init(root))
    put(root, "/by_hand", True, "omnivoice.json")
    assert run_cli(app, "voice", "remove", root, "ada").code == 0
    assert not is_verified(load(root))


@pytest.mark.parametrize("model", STATEFUL)
@pytest.mark.parametrize("fault", FAULTS)
def test_the_probes_notice_one_wrong_write_in_any_function(root, fault):
    broken = 0
    for name, graph in load(root)["graphs"].items():
        package = graph["formats"]["mlpackage"]
        for function, signature in graph["functions"].items():
            if ranks := [len(state["shape"]) for state in signature["states"].values()]:
                with restoring(root, f"{package}/Data/com.apple.CoreML/model.mlmodel"):
                    break_cache(root / package, function, fault, max(ranks))
                    assert "probe-state" in rules(replayed(root, name, function)), (name, function)
                broken += 1
    assert broken


@pytest.mark.parametrize("model", ["gemma_ru", "llm"])
def test_the_probes_notice_a_hand_off_that_is_lost(root, monkeypatch):
    monkeypatch.setattr(bundle_spec.Session, "hand_over", lambda *arguments: None)
    assert [each.where[:14] for each in replayed(root)] == ["probes/prefill"]


@pytest.mark.parametrize("model", STATEFUL)
def test_the_probes_notice_a_cache_whose_rows_cannot_be_written_twice(root, monkeypatch):
    """Only a rewind can show that."""
    predict = Model.predict

    def keeping_rows(self, inputs, state=None):
        caches = [name for name, each in self.signature.states.items() if len(each.shape) > 1]
        before = {name: state.read_state(name) for name in caches}
        outputs = predict(self, inputs, state)
        for name, old in before.items():
            state.write_state(name, np.where(old == 0, state.read_state(name), old))
        return outputs

    monkeypatch.setattr(Model, "predict", keeping_rows)
    assert "probe-state" in rules(replayed(root))
