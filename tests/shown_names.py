"""The public names that the manual shows. A release records them, and later ones must have them."""

import importlib
import inspect
import re
from typing import Literal, Unpack, get_args, get_origin

import typer.main
from manual_pages import MODULES, PAGES, PROGRAMS, app_of


def offered():
    """Each name as words: a command and a flag, say, or a module, a function and an argument."""
    for package in ("mlprogram", *MODULES.values()):
        module = importlib.import_module(package)
        for name in module.__all__:
            yield from _python((package, name), getattr(module, name))
    for program in PROGRAMS:
        yield from _command((program,), typer.main.get_command(app_of(program)))
    yield from (("rule", each) for each in _rules())


def shown():
    """Those whose every word is in the code or the code spans of one page."""
    pages = [page.read_text("utf-8") for page in PAGES if "develop" not in page.parts]
    code = [" ".join(re.findall(r"```.*?```|`[^`\n]+`", page, re.S)) for page in pages]
    words = [set(re.findall(r"[\w-]+", each)) for each in code]
    return sorted({" ".join(n) for n in offered() if any(set(n[1:]) <= each for each in words)})


def _python(name, thing):
    yield name
    if get_origin(thing) is Literal:
        yield from ((*name, value) for value in get_args(thing))
    elif inspect.isfunction(thing):
        for parameter in inspect.signature(thing).parameters.values():
            if get_origin(parameter.annotation) is Unpack:
                yield from (
                    (*name, key) for key in get_args(parameter.annotation)[0].__annotations__
                )
            elif parameter.name != "self":
                yield (*name, parameter.name)
    elif inspect.isclass(thing) and not issubclass(thing, Exception):
        yield from _python(name, thing.__init__) if inspect.isfunction(thing.__init__) else ()
        yield from ((*name, field) for field in thing.__annotations__)
        for key, member in inspect.getmembers(thing):
            if not key.startswith("_") and not hasattr(dict, key):
                yield from _python((*name, key), member if inspect.isfunction(member) else None)


def _command(name, command):
    yield name
    for key, below in getattr(command, "commands", {}).items():
        yield from _command((*name, key), below)
    for each in command.params:
        for flag in (*each.opts, *each.secondary_opts) if each.param_type_name == "option" else ():
            yield (*name, flag)
            yield from ((*name, flag, choice) for choice in getattr(each.type, "choices", ()))


def _rules():
    from bundle_spec.spec.rules import _RULES
    from mlprogram.analysis.lint.registry import CHECKS
    from mlprogram.faults import FAULTS

    return {*_RULES, *FAULTS, *CHECKS}
