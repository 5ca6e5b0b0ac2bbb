"""Whatever the order of build, init, pull, `voice add` and edits by hand, nothing is lost.

No private byte is pushed, and no served reply mixes two builds.
"""

import itertools
import json
import random
import re
import shutil
import stat
import tarfile
from contextlib import suppress
from unittest import mock

import numpy as np
import pytest
import soundfile
from bundle_edits import contents, load, put, rules
from omnivoice_support import build, voice_document, write_voice
from record_release import RELEASES
from serve_support import serving

import bundle_spec
from bundle_spec import BundleError, init, pull
from bundle_spec.spec.models import describe
from coreml_model_kit.runtime import pcm16
from omnivoice_coreml import Pipeline, voices
from omnivoice_coreml.cli import app

REPOSITORY = "owner/speech"


@pytest.fixture(autouse=True)
def _quick_designs(monkeypatch):
    monkeypatch.setattr(voices, "DESIGN_STEPS", 1)


@pytest.fixture(scope="module", autouse=True)
def _each_model_is_checked_once():
    """These tests validate a few models hundreds of times. The same bytes give the same result."""
    checked = {}

    def describe_once(model, **options):
        key = (frozenset(contents(model).items()), *options.items())
        if key not in checked:
            checked[key] = describe(model, **options)
        return checked[key]

    with mock.patch("bundle_spec.checks.validate.graphs.describe", describe_once):
        yield


@pytest.fixture(scope="module")
def built(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    rita = write_voice(folder, "rita")
    (terms := folder / "llama.txt").write_text("META LLAMA 3 COMMUNITY LICENSE AGREEMENT\n")
    options = {"buckets": [32], "longest_voice": 5, "voices": rita, "license_files": [terms]}
    return build(folder / "out", checkpoint=checkpoint, **options)


@pytest.fixture
def rebuild(built, checkpoint, monkeypatch):
    """The real build, but for converting the same two graphs again."""
    monkeypatch.setattr("omnivoice_coreml.converter.headroom.fit_projections", lambda *_: None)
    monkeypatch.setattr(
        "coreml_model_kit.converter.save_package",
        lambda path, *_, **__: shutil.copytree(built / path.name, path),
    )
    options = {"buckets": [32], "longest_voice": 5, "license_files": [built.with_name("llama.txt")]}
    return lambda out: build(out, checkpoint=checkpoint, **options)


@pytest.fixture
def repository(hub, built, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.DOWNLOAD_CHUNK_SIZE", 2**20)
    return hub.add(REPOSITORY, contents(built))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def add_voice(root, name, seed=0, publish=True):
    """What `voice add NAME --instruct male --replace` calls. It returns the file's bytes."""
    voices.Voices(root, engine="numpy").add_design(
        name, "male", text="Hi." if publish else "SECRET.", seed=seed, replace=True, publish=publish
    )
    return (root / f"{'' if publish else '.private/'}voices/{name}.json").read_bytes()


def errors(root):
    return rules(bundle_spec.validate(root), "error")


class Folder:
    """A bundle's folder, the steps that can befall it, and what the person has put in it."""

    def __init__(self, root, built, rebuild, repository, seed):
        self.root, self.built, self.rebuild, self.repository = root, built, rebuild, repository
        self.choose, self.numbers = random.Random(seed).choice, itertools.count()
        self.by_hand, self.designed, self.declared = set(), set(), None
        self.is_broken = False  # by hand, and not measured since
        self.pull() if seed % 2 else self.build()
        root.chmod(0o700)

    def build(self):
        self.rebuild(self.root)
        self.is_broken = False

    def pull(self):
        """The publisher's next version has one file new or changed, and the last one's gone."""
        number = next(self.numbers)
        release = shutil.copytree(self.built, self.root.with_name(f"release-{number}"))
        news = self.choose(["NOTICE", "notes.txt", "Extra.txt", "voices/mine.json"])
        (release / news).write_text(json.dumps(voice_document("mine", text=f"Theirs {number}.")))
        names = sorted(path.stem for path in release.glob("voices/*.json"))
        put(release, "/voices", names, "omnivoice.json")
        init(release)
        self.repository.commit(contents(release))
        pull(REPOSITORY, out=self.root)
        self.is_broken = False

    def init(self):
        init(self.root)
        # A voice's file that was put there by hand is not in the app's list yet.
        listed = {path for path in load(self.root)["files"] if re.fullmatch(r"voices/.*json", path)}
        self.is_broken = len(listed) != len(load(self.root, "omnivoice.json")["voices"])
        assert ("index-differs" in errors(self.root)) == self.is_broken

    def add_a_private_voice(self):
        self.designed.discard(self._read(".private/voices/SECRET.json"))
        self.designed.add(add_voice(self.root, "SECRET", next(self.numbers), publish=False))

    def add_a_private_file(self):
        (self.root / ".gitignore").write_text("diary.txt\n")
        path = self.choose([".env", "AuthKey.p8", "diary.txt", "voices/.call.wav"])
        was_broken = self.is_broken
        self._write(path, f"SECRET {next(self.numbers)}")
        self.is_broken = was_broken

    def push(self):
        result = bundle_spec.push(self.root, "owner/mine", revision="staging")
        assert result.commit or self.is_broken, result.findings

    def add_voice(self):
        name = self.choose(["rita", "mine"])
        self.designed.discard(self._read(f"voices/{name}.json"))  # the person asks to replace it
        self.designed.add(add_voice(self.root, name, next(self.numbers)))

    def remove_voice(self):
        if voice := self._read("voices/mine.json"):
            self.designed.discard(voice)
            voices.Voices(self.root, engine="numpy").remove("mine")
            assert self._read("voices/mine.json") is None

    def add_a_file(self):
        path = self.choose(["README.md", "notes.txt", "extra.txt", "NOTICE.orig", "voices/a.wav"])
        if path != "extra.txt" or not self._read("Extra.txt"):  # a Mac has no room for both
            self._write(path, f"mine {next(self.numbers)}")

    def edit_the_notice(self):
        self._write("NOTICE", f"mine {next(self.numbers)}")

    def edit_a_voice(self):
        name = self.choose(["rita", "mine"])
        document = voice_document(name, text=f"Mine {next(self.numbers)}.")
        self._write(f"voices/{name}.json", json.dumps(document))

    def edit_the_config(self):
        config = load(self.root, "omnivoice.json") | {"model": f"mine {next(self.numbers)}"}
        self._write("omnivoice.json", json.dumps(config))

    def edit_the_manifest(self):
        self.declared = f"Declared {next(self.numbers)}."
        put(self.root, "/description", self.declared)

    def _read(self, path):
        with suppress(FileNotFoundError):
            return (self.root / path).read_bytes()

    def _write(self, path, text):
        for known in (self.by_hand, self.designed):
            known.discard(self._read(path))
        (self.root / path).parent.mkdir(exist_ok=True)
        (self.root / path).write_text(text)
        self.by_hand.add(text.encode())
        self.is_broken = True


COMMANDS = ["build", "pull", "init", "add_voice", "push"]
PRIVATE = ["add_a_private_voice", "add_a_private_file"]
BY_HAND = ["add_a_file", "edit_the_notice", "edit_a_voice", "edit_the_config", "edit_the_manifest"]


@pytest.mark.filterwarnings("ignore:Use .content=:DeprecationWarning")
@pytest.mark.parametrize("seed", range(4))
def test_no_order_of_commands_loses_or_sends_a_persons_bytes(
    out, built, rebuild, repository, hub, seed
):
    folder, steps = Folder(out, built, rebuild, repository, seed), []
    for _ in range(30):
        steps.append(folder.choose([*COMMANDS, *COMMANDS, "remove_voice", *BY_HAND, *PRIVATE]))
        getattr(folder, steps[-1])()
        found = set(contents(out).values())
        assert not (folder.by_hand | folder.designed) - found, steps
        assert not folder.declared or any(folder.declared.encode() in each for each in found), steps
        assert stat.S_IMODE(out.stat().st_mode) == 0o700, steps
        assert folder.is_broken or not errors(out), steps
    folder.add_a_private_voice()
    folder.build()
    folder.push()
    for files in hub.repositories["owner/mine"].commits.values():
        assert [path for path, data in files.items() if b"SECRET" in path.encode() + data] == [], (
            steps
        )


def test_a_server_follows_any_order_of_changes_and_never_mixes_two_builds(
    out, built, hub, repository, tmp_path
):
    """The other build has the same files and sizes, and other weights in both of its graphs."""
    other = shutil.copytree(built, tmp_path / "other")
    for weights in other.glob("*.mlpackage/Data/*/weights/weight.bin"):
        data = np.fromfile(weights, np.uint8)
        size = int(data[72:80].view("<u8")[0])
        data[129 : 128 + size : 2] ^= 0x80  # the signs of the first tensor
        data.tofile(weights)
    init(other)
    builds, choose = [built, other], random.Random(0).choice
    request = {"model": "out", "input": "Hi.", "voice": "rita", "response_format": "pcm"}
    replies = [
        pcm16(Pipeline(each, engine="numpy").synthesize("Hi.", voice="rita").audio)
        for each in builds
    ]
    assert replies[0] != replies[1]

    def pull_it(index):
        repository.commit(contents(builds[index]))
        pull(REPOSITORY, out=out)

    def copy_it(index, part="."):
        options = {"dirs_exist_ok": True, "copy_function": shutil.copyfile}
        shutil.copytree(builds[index] / part, out / part, **options)

    pull_it(0)
    with serving(tmp_path, out) as server:
        for step in range(1, 7):
            assert server.post("/v1/audio/speech", **request).content == replies[(step - 1) % 2]
            change = choose([pull_it, copy_it])
            if change is copy_it:
                copy_it(step % 2, choose(["step.mlpackage", "HiggsAudio2Decoder.mlpackage"]))
                answer = server.post("/v1/audio/speech", **request)
                assert (
                    answer.content in replies or answer.json()["error"]["code"] == "model_changed"
                )
            change(step % 2)
            write_voice(out / ".private/voices", "SECRET")
            bundle_spec.push(out, "owner/mine", revision="staging")
    assert b"SECRET" not in b"".join(hub.repositories["owner/mine"].files("staging").values())


def test_a_recording_and_its_samples_are_sent_only_once_the_voice_is_published(
    rebuild, hub, out, tmp_path, run_cli
):
    def sent():
        bundle_spec.push(out, "owner/mine", revision="staging")
        files = hub.repositories["owner/mine"].files("staging")
        return {path for path, data in files.items() if b"SECRET" in path.encode() + data}

    soundfile.write(
        call := tmp_path / "SECRET.wav", np.random.default_rng(0).uniform(-0.5, 0.5, 48000), 24000
    )
    run_cli(
        app, "voice", "add", rebuild(out), "SECRET", "--recording", call, "--text", "SECRET words."
    )
    run_cli(app, "evaluate", out, "--record", "--no-transcribe", "--quality", 1)
    init(out)
    assert (sent(), Pipeline(out).voices) == (set(), ["SECRET"])
    assert run_cli(app, "voice", "publish", out, "SECRET").code == 0
    assert sent() == {"voices/SECRET.json", "omnivoice.json", "bundle.json"}
    assert run_cli(app, "voice", "unpublish", out, "SECRET").code == 0
    assert (sent(), Pipeline(out).voices) == (set(), ["SECRET"])

    measured = (out / "speech_validation.json").read_bytes()
    rebuild(out)
    assert ((out / "speech_validation.json.orig").read_bytes(), errors(out)) == (measured, set())
    assert ((out / "samples/plain.wav.orig").exists(), (out / "samples/plain.wav").exists()) == (
        True,
        False,
    )


def test_a_voice_and_its_recording_outlast_a_rebuild_and_a_pull(rebuild, repository, out):
    rebuild(out)
    voice = add_voice(out, "mine")
    (out / "voices/mine.wav").write_bytes(b"a recording")
    rebuild(out)
    pull(REPOSITORY, out=out)
    kept = {"mine.json": voice, "mine.wav": b"a recording"}
    assert (kept.items() <= contents(out / "voices").items(), errors(out)) == (True, set())


def test_a_voice_added_to_a_download_is_valid_after_the_next_pull(repository, built, out):
    pull(REPOSITORY, out=out)
    add_voice(out, "mine")
    pull(REPOSITORY, out=out)
    assert (contents(out).keys(), errors(out)) == ({*contents(built), "voices/mine.json"}, set())
    assert load(out)["files"]["voices/mine.json"]["schema"] == "schemas/voice.schema.json"
    assert load(out, "omnivoice.json")["voices"] == ["mine", "rita"]
    put(out, "/voices", ["rita"], "omnivoice.json")
    init(out)
    assert errors(out) == {"index-differs"}


def test_a_replaced_voice_is_set_aside_by_a_pull(repository, out, caplog):
    pull(REPOSITORY, out=out)
    voice = add_voice(out, "rita")
    pull(REPOSITORY, out=out)
    assert (out / "voices/rita.json.orig").read_bytes() == voice
    assert ("as voices/rita.json.orig" in caplog.text, errors(out)) == (True, set())


def test_the_voice_commands_leave_nothing_of_their_own_behind(rebuild, out):
    before = contents(rebuild(out)).keys()
    for seed in range(2):
        add_voice(out, "mine", seed)
        rebuild(out)
    voices.Voices(out, engine="numpy").remove("mine")
    assert contents(out).keys() - before == {"schemas/voice.schema.json"}


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0", "0.3.0"])
def test_the_voices_of_an_earlier_release_outlast_a_pull(built, repository, tmp_path, release):
    with tarfile.open(RELEASES / release / "bundles.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    before = contents((root := tmp_path / "omnivoice") / "voices")
    put(root, "/sources", load(built)["sources"])  # the same model as the repository's
    add_voice(root, "new")
    for _ in range(2):
        pull(REPOSITORY, out=root)
    assert before.items() <= contents(root / "voices").items()
    assert (Pipeline(root).voices, errors(root)) == (["designed", "new", "recorded", "rita"], set())
    set_aside = [path for path in contents(root) if re.search("(mlpackage|json).orig", path)]
    assert set_aside in ([], ["bundle.json.orig"])  # which was edited above


@pytest.mark.parametrize("name", ["mine", "omnivoice-coreml"])
def test_a_folder_that_init_described_is_refused_whatever_its_name(
    built, rebuild, repository, tmp_path, name
):
    shutil.copytree(built / "step.mlpackage", (root := tmp_path / name) / "Mine.mlpackage")
    (root / "notes.txt").write_text("mine")
    init(root)
    before = contents(root)
    for write in (rebuild, lambda out: pull(REPOSITORY, out=out)):
        with pytest.raises(BundleError, match="holds another bundle"):
            write(root)
    assert contents(root) == before


def test_a_bundle_that_was_renamed_is_still_the_builds(rebuild, out):
    init(rebuild(out), name="my-speech")
    assert errors(rebuild(out)) == set()
