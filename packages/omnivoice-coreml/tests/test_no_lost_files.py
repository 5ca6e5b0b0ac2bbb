"""Whatever the order of build, init, pull, `voice add` and edits by hand, nothing is lost."""

import itertools
import json
import random
import shutil
import stat
import tarfile
from contextlib import suppress

import pytest
from bundle_edits import contents, load, put, rules
from omnivoice_support import build, voice_document, write_voice
from record_release import RELEASES

import bundle_spec
from bundle_spec import BundleError, init, pull
from omnivoice_coreml import Pipeline, voices

REPOSITORY = "owner/speech"


@pytest.fixture(autouse=True)
def _quick_designs(monkeypatch):
    monkeypatch.setattr(voices, "DESIGN_STEPS", 1)


@pytest.fixture(scope="module")
def built(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    rita = write_voice(folder, "rita")
    return build(folder / "out", checkpoint=checkpoint, buckets=[32], longest_voice=5, voices=rita)


@pytest.fixture
def rebuild(built, checkpoint, monkeypatch):
    """The real build, but for converting the same two graphs again."""
    monkeypatch.setattr("omnivoice_coreml.converter.headroom.fit_projections", lambda *_: None)
    monkeypatch.setattr(
        "coreml_model_kit.converter.save_package",
        lambda path, *_, **__: shutil.copytree(built / path.name, path),
    )
    return lambda out: build(out, checkpoint=checkpoint, buckets=[32], longest_voice=5)


@pytest.fixture
def repository(hub, built, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.DOWNLOAD_CHUNK_SIZE", 2**20)
    return hub.add(REPOSITORY, contents(built))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def add_voice(root, name, seed=0):
    """What `voice add NAME --instruct male --replace` calls. It returns the file's bytes."""
    voices.Voices(root, engine="numpy").add_design(
        name, "male", text="Hi.", seed=seed, replace=True
    )
    return (root / f"voices/{name}.json").read_bytes()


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
        init(release)
        self.repository.commit(contents(release))
        pull(REPOSITORY, out=self.root)
        self.is_broken = False

    def init(self):
        init(self.root)
        self.is_broken = False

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
        (self.root / path).write_text(text)
        self.by_hand.add(text.encode())
        self.is_broken = True


COMMANDS = ["build", "pull", "init", "add_voice"]
BY_HAND = ["add_a_file", "edit_the_notice", "edit_a_voice", "edit_the_config", "edit_the_manifest"]


@pytest.mark.parametrize("seed", range(4))
def test_no_order_of_commands_loses_a_persons_bytes(out, built, rebuild, repository, seed):
    folder, steps = Folder(out, built, rebuild, repository, seed), []
    for _ in range(30):
        steps.append(folder.choose([*COMMANDS, *COMMANDS, "remove_voice", *BY_HAND, "add_a_file"]))
        getattr(folder, steps[-1])()
        found = set(contents(out).values())
        assert not (folder.by_hand | folder.designed) - found, steps
        assert not folder.declared or any(folder.declared.encode() in each for each in found), steps
        assert stat.S_IMODE(out.stat().st_mode) == 0o700, steps
        assert folder.is_broken or not errors(out), steps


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


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_the_voices_of_an_earlier_release_outlast_a_pull(repository, tmp_path, release):
    with tarfile.open(RELEASES / release / "bundles.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    before = contents((root := tmp_path / "omnivoice") / "voices")
    add_voice(root, "new")
    for _ in range(2):
        pull(REPOSITORY, out=root)
    assert before.items() <= contents(root / "voices").items()
    assert (Pipeline(root).voices, errors(root)) == (["designed", "new", "recorded", "rita"], set())
    assert not any("mlpackage.orig" in path or "json.orig" in path for path in contents(root))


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
