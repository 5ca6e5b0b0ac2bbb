"""A visitor to the loopback Hub, who runs all that a bundle's card shows."""

import runpy
import shlex
import subprocess
import sys
from contextlib import chdir
from pathlib import Path
from unittest import mock

import pytest
from bundle_edits import contents, load
from manual_pages import app_of
from markdown_it import MarkdownIt

from bundle_spec.publish.card import update_card


def follow_card(bundle, hub, folder, branch="main"):
    """Returns the card, the visitor's copy of the bundle, and the names that its Python set."""
    hub.add("owner/model").commit(contents(bundle), branch)
    card = update_card("", load(bundle), "owner/model" + ("" if branch == "main" else f"@{branch}"))
    names = {}
    with chdir(folder):
        for block in (each for each in MarkdownIt().parse(card) if each.type == "fence"):
            if block.info == "python":
                exec(block.content, names)
            else:
                for line in block.content.splitlines():
                    _run(*shlex.split(line))
        return card, Path.cwd(), names


def _run(program, *words):
    if program == "cd":
        chdir(*words).__enter__()  # the caller's own goes back
    elif program == "hf":
        subprocess.run([Path(sys.executable).with_name("hf"), *words], check=True)
    elif program == "pip":  # a test of its own installs them
        assert words[:2] == ("install", "-r")
        assert Path(words[2]).is_file()
    else:
        with pytest.raises(SystemExit) as stop, mock.patch("sys.argv", list(words)):  # noqa: PT012
            if program == "python":
                runpy.run_path(words[0], run_name="__main__")
            else:
                app_of(program)(list(words))
        assert stop.value.code == 0, words
