"""The manual's pages, and the examples in them."""

import importlib
import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGES = [
    ROOT / "README.md",
    *sorted(ROOT.glob("docs/**/*.md")),
    *sorted(ROOT.glob("packages/*/README.md")),
]
MODELS = ["zenz", "gemma-ru", "moss-tts", "omnivoice", "llm"]
MODULES = {"coreml-bundle": "bundle_spec"} | {
    f"{model}-coreml": f"{model}-coreml".replace("-", "_") for model in MODELS
}
PROGRAMS = MODULES | {"coreml-serve": "coreml_serve"}  # which has no Python API


def app_of(program):
    return importlib.import_module(f"{PROGRAMS[program]}.cli").app


def flags(command):
    """Of a Click command, and of all below it."""
    own = {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
    below = map(flags, getattr(command, "commands", {}).values())
    return {flag for flag in own if flag.startswith("--")}.union(*below)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def commands(page):
    """The words of each line that runs one of our programs, up to any pipe or redirection."""
    for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
        words = shlex.split(line, comments=True)
        if words and words[0] in PROGRAMS:
            yield words[
                : next((i for i, word in enumerate(words) if word in ("<", ">", "|")), None)
            ]
