"""`push`, with huggingface_hub's own client against the loopback Hub."""

import json
import random
import shutil

import pytest
import toy_bundle
from bundle_edits import GONE, contents, load, model_spec, put
from loopback_hub import TOKEN, RefusalError

import bundle_spec
from bundle_spec import Session, init, push
from bundle_spec.checks.replay import record_run, run_probes
from bundle_spec.errors import HubError
from bundle_spec.publish.card import BEGIN
from bundle_spec.publish.gates import for_default_branch

REPOSITORY = "owner/toy"

# huggingface_hub's own way of sending a file.
pytestmark = pytest.mark.filterwarnings("ignore:Use .content=:DeprecationWarning")


def record_as_a_mac(root, **changes):
    """A stand-in for a Mac: NumPy runs the probes, and the record names Core ML."""
    session = Session(root, engine="numpy")
    record_run(session, {**run_probes(session).run, "engine": "coreml", "chip": "M0", **changes})


def published(hub, revision="main"):
    files = hub.repositories[REPOSITORY].files(revision)
    return {
        path: data for path, data in files.items() if path not in (".gitattributes", "README.md")
    }


def refusals(result):
    return {each.rule for each in result.findings if each.severity == "error" and not each.waived}


@pytest.fixture(scope="module")
def replayed_toy(toy, tmp_path_factory):
    root = shutil.copytree(toy, tmp_path_factory.mktemp("replayed") / "toy")
    record_as_a_mac(root)
    return root


@pytest.fixture
def ready(replayed_toy, tmp_path):
    """A bundle that has all that the default branch asks for."""
    return shutil.copytree(replayed_toy, tmp_path / "ready")


@pytest.fixture
def released(hub, ready):
    repository = hub.add(REPOSITORY, contents(ready))
    repository.tags["v1.0.0"] = repository.branches["main"]
    return repository


def test_a_bundle_goes_from_staging_through_a_mac_to_main(cli, hub, bundle, tmp_path):
    put(bundle, "/required_formats", ["mlpackage"])
    assert cli("push", bundle, REPOSITORY, "--revision", "staging", "--private").code == 0
    repository = hub.repositories[REPOSITORY]
    assert (published(hub, "staging"), published(hub)) == (contents(bundle), {})
    assert repository.private
    assert not repository.tags

    mac = tmp_path / "mac"
    assert cli("pull", f"{REPOSITORY}@staging", "--out", mac).code == 0
    refused = cli("push", mac, REPOSITORY)
    assert (refused.code, "[push-replay]" in refused.out) == (1, True)
    toy_bundle.add_compiled(mac)
    record_as_a_mac(mac)
    parent = repository.branches["main"]
    result = json.loads(cli("push", mac, REPOSITORY, "--json").out)

    assert (result["parent"], result["tag"]) == (parent, "v1.0.0")
    assert repository.parents[result["commit"]] == parent
    assert repository.tags == {"v1.0.0": result["commit"]}
    assert repository.files()["README.md"].decode().count(BEGIN) == 1
    assert f"hf download {REPOSITORY} --local-dir" in repository.files()["README.md"].decode()
    assert "decode.mlmodelc/model.mil" in published(hub)
    assert cli("validate", f"{REPOSITORY}@v1.0.0").code == 0


def _unloadable(root):
    with model_spec(root / "decode.mlpackage") as spec:
        spec.specificationVersion = 8  # too early for state
    init(root)


def _variant_only(root):
    for name in ("prefill.mlpackage", "probes", "voices"):
        shutil.rmtree(root / name)
    for name in ("rope.npy", "tokenizer.model"):
        (root / name).unlink()


@pytest.mark.parametrize(
    ("rule", "spoil"),
    [
        ("file-missing", lambda root: (root / "embed.bin").unlink()),
        ("manifest-schema", lambda root: put(root, "/graphs", GONE)),
        ("push-stand-in", lambda root: put(root, "/stand_in", True)),
        ("push-license", lambda root: put(root, "/licenses/0/files", ["LICENSE-codec"])),
        ("push-partial", _variant_only),
    ],
)
def test_no_branch_takes_a_faulty_bundle(hub, bundle, rule, spoil):
    spoil(bundle)
    result = push(bundle, REPOSITORY, revision="staging")
    assert (result.accepted, refusals(result), hub.requests) == (False, {rule}, [])


def test_an_error_of_the_lint_stops_a_valid_bundle(hub, bundle):
    _unloadable(bundle)
    errors = {each.rule for each in bundle_spec.lint(bundle) if each.severity == "error"}
    assert errors
    assert (refusals(push(bundle, REPOSITORY, revision="staging")), hub.requests) == (errors, [])


def test_a_folder_with_no_manifest_is_sent_to_init(cli, hub, bundle):
    (bundle / "bundle.json").unlink()
    result = cli("push", bundle, REPOSITORY)
    assert (result.code, "coreml-bundle init" in result.err, hub.requests) == (2, True, [])


UNITS = {"prefill": "all", "decode": "all", "head": "all"}


@pytest.mark.parametrize(
    ("rule", "flag", "spoil"),
    [
        ("push-unverified", "unverified", lambda root: put(root, "/verification", GONE)),
        ("push-unverified", "unverified", lambda root: put(root, "/verification/digest", "0" * 64)),
        (
            "push-unverified",
            "unverified",
            lambda root: put(root, "/verification/comparisons/0/passed", False),
        ),
        (
            "push-format",
            "missing-formats",
            lambda root: put(root, "/required_formats", ["mlmodelc"]),
        ),
        ("push-replay", "no-replay", lambda root: put(root, "/replays/0/engine", "numpy")),
        ("push-replay", "no-replay", lambda root: put(root, "/replays/0/compute_units", UNITS)),
        ("push-replay", "no-replay", lambda root: record_as_a_mac(root, chip="M9", passed=False)),
        ("push-replay", "no-replay", toy_bundle.add_compiled),
    ],
)
def test_each_rule_of_the_default_branch_has_its_own_override(cli, hub, ready, rule, flag, spoil):
    spoil(ready)
    assert (refusals(push(ready, REPOSITORY)), hub.requests) == ({rule}, [])
    result = cli("push", ready, REPOSITORY, f"--allow-{flag}", "--dry-run")
    assert (result.code, f"waived [{rule}]" in result.out) == (0, True)


@pytest.mark.parametrize("revision", ["refs/heads/main", "HEAD", "v1.0.0", "a" * 40])
def test_a_revision_must_be_a_plain_branch(cli, hub, ready, released, revision):
    assert (cli("push", ready, REPOSITORY, "--revision", revision).code, hub.writes) == (2, [])


@pytest.mark.parametrize(
    ("units", "machine", "counts"),
    [
        ("cpuAndNeuralEngine", {"devices": ["cpu", "neural_engine"]}, True),
        ("cpuAndNeuralEngine", {"devices": ["cpu", "gpu"]}, False),
        ("all", {"devices": ["cpu", "gpu"]}, False),
        ("cpuAndGPU", {"devices": ["cpu", "gpu"]}, True),
        ("cpuAndGPU", {"devices": ["cpu"]}, False),
        ("all", {"chip": "Apple M1"}, True),  # as spec 1.0 recorded them
        ("all", {"chip": "Apple M1 (Virtual)"}, False),
    ],
)
def test_a_replay_counts_only_on_a_machine_that_has_the_compute_units(
    ready, units, machine, counts
):
    for pointer in ("/graphs/head/compute_units", "/replays/0/compute_units/head"):
        put(ready, pointer, units)
    put(ready, "/replays/0/devices", GONE)
    put(ready, "/replays/0", lambda run: run | machine)
    found = [each.found for each in for_default_branch(load(ready), [])]
    assert ["with no" in each for each in found] == ([] if counts else [True])


def test_an_update_sends_only_what_changed(hub, ready, released):
    (ready / "NOTICE").write_text("More credit.")
    init(ready, version="1.0.1")
    result = push(ready, REPOSITORY)
    assert set(result.uploads) == {"NOTICE", "bundle.json", "README.md"}
    assert published(hub) == contents(ready)
    assert set(released.tags) == {"v1.0.0", "v1.0.1"}
    assert not any("weight.bin" in path for path in hub.downloads)


def test_a_break_needs_its_override_and_then_removes_the_file(hub, ready, released):
    shutil.rmtree(ready / "voices")
    init(ready, version="2.0.0")
    allow = ["push-unverified"]
    assert (refusals(push(ready, REPOSITORY, allow=allow)), hub.writes) == ({"push-breaking"}, [])
    assert push(ready, REPOSITORY, allow=[*allow, "push-breaking"]).removals == ("voices/é.json",)
    assert published(hub) == contents(ready)
    assert ".gitattributes" in released.files()


def test_a_repository_with_no_manifest_is_protected_too(hub, ready):
    old = {path.replace("head.", "old."): data for path, data in contents(ready).items()}
    del old["bundle.json"]
    hub.add(REPOSITORY, old)
    (finding,) = (each for each in push(ready, REPOSITORY).findings if each.severity == "error")
    assert (finding.rule, finding.where) == ("push-breaking", "old.mlpackage")


@pytest.mark.parametrize("known_by", ["its tag", "the default branch"])
def test_a_version_never_names_other_bytes(hub, ready, released, known_by):
    released.commit({}) if known_by == "its tag" else released.tags.clear()
    (ready / "NOTICE").write_text("Other credit.")
    init(ready)
    assert (refusals(push(ready, REPOSITORY)), hub.writes) == ({"push-version"}, [])
    assert push(ready, REPOSITORY, revision="staging").accepted


def test_the_same_push_twice_makes_one_commit(hub, ready):
    first = push(ready, REPOSITORY)
    hub.requests.clear()
    assert (push(ready, REPOSITORY).commit, hub.writes) == (first.commit, [])


def test_a_dry_run_plans_and_writes_nothing(cli, hub, ready):
    before = contents(ready)
    result = cli("push", ready, REPOSITORY, "--dry-run")
    assert (result.code, "+ config.json" in result.out, hub.writes) == (0, True, [])
    assert contents(ready) == before


def test_private_is_refused_for_a_public_repository(hub, ready, released):
    with pytest.raises(HubError, match="already public"):
        push(ready, REPOSITORY, revision="staging", private=True)
    assert hub.writes == []


def test_the_text_of_the_published_card_is_kept(hub, ready):
    repository = hub.add(REPOSITORY, {"README.md": b"# Mine\n\nMy words.\n"})
    push(ready, REPOSITORY)
    assert f"# Mine\n\nMy words.\n\n{BEGIN}" in repository.files()["README.md"].decode()


def test_a_card_edited_on_the_hub_comes_through_staging(hub, ready, released):
    released.commit({**released.files(), "README.md": b"Old words."}, "staging")
    released.commit({**released.files(), "README.md": b"New words."})
    push(ready, REPOSITORY, revision="staging")
    assert "New words." in released.files("staging")["README.md"].decode()


def test_a_gitignore_on_the_hub_drops_no_file(hub, ready):
    hub.add(REPOSITORY, {".gitignore": b"config.json\n"})
    push(ready, REPOSITORY)
    assert published(hub) == contents(ready)


def test_a_concurrent_push_is_not_overwritten(cli, hub, ready):
    repository = hub.add(REPOSITORY)
    hub.intercept("/commit/", lambda: repository.commit({"theirs.txt": b"1"}), times=1)
    result = cli("push", ready, REPOSITORY)
    assert (result.code, "Someone else has just pushed" in result.err) == (2, True)
    assert (published(hub), repository.tags) == ({"theirs.txt": b"1"}, {})


def test_a_named_parent_must_be_the_head(hub, ready):
    repository = hub.add(REPOSITORY)
    seen, head = repository.branches["main"], repository.commit({})
    with pytest.raises(HubError, match=f"expected main at {seen}, found {head}"):
        push(ready, REPOSITORY, parent=seen)
    assert push(ready, REPOSITORY, parent=head[:7]).parent == head


@pytest.mark.parametrize(
    ("request_", "action"),
    [("/revision/", 429), ("/commit/", 429), ("/commit/", "lose"), ("PUT", "drop"), ("/tag/", 503)],
)
def test_a_passing_failure_is_ridden_out(hub, ready, request_, action):
    hub.intercept(request_, action, times=1)
    commit = push(ready, REPOSITORY).commit
    repository = hub.repositories[REPOSITORY]
    assert (published(hub), repository.tags) == (contents(ready), {"v1.0.0": commit})
    assert (len(repository.commits), bool(hub.waits)) == (2, True)


@pytest.mark.parametrize(
    ("request_", "action", "words"),
    [
        ("/commit/", 429, "Too many requests"),
        ("/preupload/", 403, "token with access"),
        ("PUT", "drop", "connection to the Hub failed"),
        ("/tag/", "drop", "connection to the Hub failed"),
    ],
)
def test_a_lasting_failure_is_one_message_and_can_be_made_good(
    cli, hub, ready, request_, action, words
):
    hub.intercept(request_, action)
    result = cli("push", ready, REPOSITORY)
    assert (result.code, words in result.err, TOKEN in result.err + result.out) == (2, True, False)
    assert published(hub) in ({}, contents(ready))
    hub.interceptions.clear()
    assert push(ready, REPOSITORY).commit == hub.repositories[REPOSITORY].tags["v1.0.0"]


def test_an_upload_through_xet_arrives_whole(xet, ready):
    (ready / "large.bin").write_bytes(random.Random(0).randbytes(500_000))  # several chunks
    init(ready)
    push(ready, REPOSITORY)
    assert published(xet) == contents(ready)
    assert xet.xorbs
    assert not any("/lfs/" in line for line in xet.requests)


@pytest.mark.parametrize("request_", ["/xet-write-token/", "/xorbs/", "/v1/shards"])
@pytest.mark.parametrize(("status", "words"), [(401, "hf auth login"), (403, "token with access")])
def test_a_refusal_by_xet_is_named_once(cli, xet, ready, request_, status, words):
    xet.intercept(request_, status)
    result = cli("push", ready, REPOSITORY)
    assert (result.code, result.err.count(f"answered {status}"), xet.waits) == (2, 1, [])
    assert (words in result.err, "busy" in result.err, TOKEN in result.err) == (True, False, False)
    assert (sum(request_ in line for line in xet.requests), published(xet)) == (1, {})


@pytest.mark.parametrize(("action", "wait"), [(503, 1), ("drop", 1), (429, 100)])
def test_a_passing_failure_of_xet_is_ridden_out(xet, ready, action, wait):
    xet.intercept("/xorbs/", action, times=2)  # hf_xet itself tries twice
    push(ready, REPOSITORY)
    assert (published(xet), xet.waits) == (contents(ready), [wait])


def test_a_card_that_the_hub_refuses_is_found_before_anything_is_made(cli, hub, ready):
    hub.card_errors = ['"language" must be a code']
    result = cli("push", ready, REPOSITORY)
    assert (result.code, 'README.md ("language" must be a code)' in result.err) == (2, True)
    assert hub.writes == ["POST /api/validate-yaml"]


@pytest.mark.parametrize("request_", ["/revision/", "/validate-yaml", "/commit/"])
@pytest.mark.parametrize("header", [{"RateLimit": '"api";r=0;t=240'}, {"Retry-After": "241"}])
def test_a_rate_limit_is_waited_out_with_a_notice(cli, hub, ready, request_, header):
    hub.intercept(request_, RefusalError(429, **header), times=1)
    result = cli("push", ready, REPOSITORY)
    assert (result.code, hub.waits) == (0, [241])
    assert "limits the rate of requests. Trying again in 241 s" in result.err


def test_a_window_with_requests_left_is_not_waited_for(hub, ready):
    hub.intercept("/revision/", RefusalError(503, RateLimit='"api";r=9;t=240'), times=1)
    assert (push(ready, REPOSITORY).accepted, hub.waits) == (True, [1])


@pytest.mark.parametrize("token", ["hf_someoneElses", None])
def test_a_bad_token_is_named_as_the_cause_but_never_shown(cli, hub, ready, monkeypatch, token):
    monkeypatch.setenv("HF_TOKEN", token) if token else monkeypatch.delenv("HF_TOKEN")
    result = cli("push", ready, REPOSITORY)
    assert (result.code, "hf_" in result.err + result.out, hub.repositories) == (2, False, {})
    assert "hf auth login" in result.err


def test_the_token_is_stored_nowhere(hub, ready, tmp_path):
    push(ready, REPOSITORY, private=True)
    assert load(bundle_spec.Session(REPOSITORY).path) == load(ready)
    stored = [
        path.read_bytes()
        for root in (tmp_path, hub.home)
        for path in root.rglob("*")
        if path.is_file()
    ]
    stored += hub.repositories[REPOSITORY].files().values()
    assert not any(TOKEN.encode() in data for data in stored)
