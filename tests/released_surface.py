"""The public surface as text: a name on each line, then the words that a caller may use with it.

Words before a `*` are positional. A word without `=` is required, if it is a parameter.
"""

import importlib
import inspect
import re
from typing import Literal, Unpack, get_args, get_origin

import typer.main
from manual_pages import MODULES, PROGRAMS, app_of


def surface():
    lines = {}
    for package in ("mlprogram", *MODULES.values()):
        module = importlib.import_module(package)
        for name in module.__all__:
            lines |= _describe(f"{package}.{name}", getattr(module, name))
    for program in PROGRAMS:
        lines |= _commands(program, typer.main.get_command(app_of(program)))
    return lines | {"rules": _rules()}


def _describe(name, thing):
    if get_origin(thing) is Literal:
        return {name: list(get_args(thing))}
    if not inspect.isclass(thing):
        return {f"{name}()": _parameters(thing)}
    if issubclass(thing, Exception):
        kinds = [base.__name__ for base in thing.__mro__[1:-3]]
        return {name: [*kinds, *thing.__annotations__]}
    members = {key: value for key, value in inspect.getmembers(thing) if key[0] != "_"}
    methods = {key: value for key, value in members.items() if inspect.isroutine(value)}
    assigned = re.findall(r"\bself\.([a-z]\w*)", inspect.getsource(thing))
    lines = {name: sorted({*members, *thing.__annotations__, *assigned} - set(methods))}
    if not issubclass(thing, dict):  # a TypedDict has only its keys
        for key, method in {"__init__": thing.__init__, **methods}.items():
            if inspect.isfunction(method) or inspect.ismethod(method):
                lines[f"{name}.{key}()"] = _parameters(method)
    return lines


def _parameters(function):
    positional, keywords = [], []
    for name, each in inspect.signature(function).parameters.items():
        word = name if each.default is each.empty else _word(name, each.default)
        if each.kind is each.VAR_KEYWORD and get_origin(each.annotation) is Unpack:
            keywords += [f"{key}=" for key in get_args(each.annotation)[0].__annotations__]
        elif each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            keywords.append(f"...{name}=")
        elif name != "self":
            (keywords if each.kind is each.KEYWORD_ONLY else positional).append(word)
    return [*positional, "*", *keywords]


def _commands(name, command):
    if hasattr(command, "commands"):
        each = (_commands(f"{name} {key}", value) for key, value in command.commands.items())
        return {key: words for lines in each for key, words in lines.items()}
    positional, flags, lines = [], [], {}
    for each in command.params:
        is_flag = each.param_type_name == "option"
        for spelling in [*each.opts, *each.secondary_opts] if is_flag else [each.name.upper()]:
            word = spelling if each.required else _word(spelling, each.default)
            (flags if is_flag else positional).append(word)
        if choices := getattr(each.type, "choices", None):
            lines[f"{name} {each.opts[0]}"] = list(choices)
    return {f"{name}()": [*positional, "*", *flags], **lines}


def _word(name, default):
    return f"{name}={'' if default is None else default}".replace(" ", "")


def _rules():
    from bundle_spec.spec.rules import _RULES
    from mlprogram.analysis.lint.registry import CHECKS
    from mlprogram.faults import FAULTS

    return sorted({*_RULES, *FAULTS, *CHECKS})


def breaks(released, current):
    """What a caller of the `released` surface would miss in the `current` one."""
    for name, words in released.items():
        now = current.get(name)
        if now is None:
            yield f"{name} is gone"
            continue
        yield from (f"{name} has lost {word}" for word in words if word not in now)
        if name.endswith("()"):
            yield from (f"{name} now needs {w}" for w in now if "=" not in w and w not in words)
            if now[: words.index("*")] != words[: words.index("*")]:
                yield f"{name} takes its arguments in another order"
