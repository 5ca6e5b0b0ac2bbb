"""Markdown in which a manifest's text stays text."""

import re
from collections.abc import Iterable, Sequence
from urllib.parse import quote

_FITS_A_CODE_SPAN = re.compile(r"[\w(\[.][\w ./:;,()\[\]@=+-]*")


def escape(text: object) -> str:
    """Text on one line, with nothing that Markdown or HTML would act on."""
    line = "".join(each for each in " ".join(str(text).split()) if each.isprintable())
    return re.sub(r"[\\`*_\[\]<>|&#~$]|^[-+=]|(?<=\d)[.)](?= )", r"\\\g<0>", line)


def code(name: str) -> str:
    """A name or a path. A code span has no escapes, so an unusual one is set as plain text."""
    return f"`{name}`" if _FITS_A_CODE_SPAN.fullmatch(name) else escape(name)


def link(text: str, target: str) -> str:
    return f"[{escape(text)}]({quote(target, safe='/:')})"


def file_link(path: str) -> str:
    return link(path, f"./{path}")


def fenced(language: str, text: str) -> str:
    """A block of code that its text cannot close, and that holds no mark of a generated block."""
    lines = ("".join(filter(str.isprintable, line)) for line in text.expandtabs(4).splitlines())
    text = "\n".join(lines).replace("<!-- coreml-bundle", "<!--  coreml-bundle")
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language if language.isalnum() else ''}\n{text}\n{fence}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The cells are Markdown already. A column that is empty in every row is left out."""
    body = list(rows)
    columns = [index for index in range(len(header)) if any(row[index] for row in body)]
    lines = [header, ["---"] * len(header), *body] if body else []
    return "\n".join(f"| {' | '.join(line[index] for index in columns)} |" for line in lines)


def folded(title: str, *blocks: str) -> str:
    return "\n\n".join([f"<details>\n<summary>{title}</summary>", *blocks, "</details>"])
