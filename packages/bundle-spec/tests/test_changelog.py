"""`push --changelog`, against the loopback Hub."""

import shutil

import pytest
from bundle_edits import contents, load, put

from bundle_spec import BundleError, init, push, validate
from bundle_spec.publish.card import END
from bundle_spec.publish.changelog import BEGIN, update_changelog
from bundle_spec.spec.digests import is_verified

REPOSITORY = "owner/toy"
ALLOW = ["push-replay", "push-unverified"]

pytestmark = pytest.mark.filterwarnings("ignore:Use .content=:DeprecationWarning")


def block(text):
    return f"{BEGIN}\n\n{text}\n\n{END}\n"


def published(hub):
    return hub.repositories[REPOSITORY].files()["CHANGELOG.md"].decode()


@pytest.fixture
def update(hub, bundle, toy, tmp_path):
    """Version 1.0.0 is out with a changelog. This is a fresh build of 1.1.0, which has none."""
    assert push(bundle, REPOSITORY, changelog=True, allow=ALLOW).commit
    root = shutil.copytree(toy, tmp_path / "update")
    put(root, "/rate", 24000, "config.json")
    (root / "voices/<b>.json").write_text("{}")
    init(root, version="1.1.0")
    return root


def test_the_first_push_keeps_the_bundle_verified_and_can_be_repeated(hub, bundle, cli):
    command = ("push", bundle, REPOSITORY, "--changelog", "--allow-no-replay")
    assert cli(*command).code == 0
    assert published(hub) == "# Changelog\n\n## 1.0.0\n\n" + block("The first version.")
    assert is_verified(load(bundle))
    assert "already at this bundle" in cli(*command).out


def test_an_update_says_what_changed_above_the_older_versions(hub, update):
    assert push(update, REPOSITORY, changelog=True, allow=ALLOW).commit
    entry = (
        "An app written for 1.0.0 still works with this version.\n\n"
        "Changed settings:\n\n- config.json\\#/rate: changed (was 16000, now 24000)\n\n"
        "Changed files:\n\n- config.json\n\n"
        "New files:\n\n- voices/\\<b\\>.json"
    )
    older = "## 1.0.0\n\n" + block("The first version.")
    assert published(hub) == f"# Changelog\n\n## 1.1.0\n\n{block(entry)}\n{older}"
    assert [each.where for each in validate(update)] == ["config.json"]  # it is no longer verified


def test_a_break_is_named_and_a_retry_rewrites_the_entry(hub, update):
    voice = update / "voices/é.json"
    data = voice.read_bytes()
    voice.unlink()
    init(update)
    assert not push(update, REPOSITORY, changelog=True, allow=ALLOW).accepted
    text = (update / "CHANGELOG.md").read_text("utf-8")
    assert "1.0.0 breaks with this version.\n\nBreaks:\n\n- voices/é.json: gone" in text
    voice.write_bytes(data)
    init(update)
    assert push(update, REPOSITORY, changelog=True, allow=ALLOW).commit
    assert ("Breaks" in published(hub), published(hub).count(BEGIN)) == (False, 2)


def test_a_persons_text_stays_in_place_and_theirs(hub, update):
    own = "# News\r\n\r\n## Unreleased\r\n\r\n## [1.1.0] - 2026-01-15\r\n\r\nFaster.\r\n"
    (update / "CHANGELOG.md").write_bytes(own.encode())
    assert push(update, REPOSITORY, changelog=True, allow=ALLOW).commit
    assert published(hub).startswith(f"{own}\r\n{BEGIN}\r\n")
    assert "## 1.0.0\r\n" in published(hub)
    assert not list(update.glob("*.orig"))
    assert load(update)["files"]["CHANGELOG.md"]["by_hand"]


def test_a_dry_run_plans_the_changelog_and_writes_nothing(hub, update):
    before = contents(update)
    plan = push(update, REPOSITORY, changelog=True, dry_run=True, allow=ALLOW)
    assert (plan.accepted, "CHANGELOG.md" in plan.uploads) == (True, True)
    assert (contents(update), "1.1.0" in published(hub)) == (before, False)


def test_a_block_that_another_machine_published_comes_along():
    own = "### v1.0.0\n\nMine.\n\n#### Fixed for iOS 18.0.1\n\nA fault.\n"
    found = update_changelog(own, f"{own}\n{block('Old.')}", "1.1.0-rc.1", "New.")
    assert found == f"### 1.1.0-rc.1\n\n{block('New.')}\n{own}\n{block('Old.')}"
    assert update_changelog(found.replace("\n", "\r"), "", "1.1.0-rc.1", "New.") == found


@pytest.mark.parametrize("marks", [BEGIN, END, f"{END}\n{BEGIN}", f"{BEGIN}\nMine.\n{block('')}"])
def test_a_lone_mark_is_refused_rather_than_lose_text(marks):
    with pytest.raises(BundleError, match="an end mark after each begin mark"):
        update_changelog(f"## 1.0.0\n{marks}\n", "", "1.0.0", "New.")
