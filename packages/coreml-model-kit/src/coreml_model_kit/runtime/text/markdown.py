"""Markdown removal that takes away marks, and never a letter or a digit.

Blocks are read line by line, since a full parser drops what it has no place for: a list's numbers,
a row's extra cells, a link's address, and whatever is nested too deeply.
"""

from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING

import regex

if TYPE_CHECKING:
    from markdown_it import MarkdownIt

_CONTAINERS = regex.compile(
    r"(?:\s*+(?:>|(?P<bullet>[-*+])(?:\s++\[[ xX]\](?=\s))?(?=\s|$)))*+\s*+"
)
_NUMBERED = regex.compile(r"(\d{1,9})[.)]\s")
_HEADING = regex.compile(r"#{1,6}(?:\s++|$)(.*?)(?:\s#++)?")
_FENCE = regex.compile(r"(`{3,}+(?!.*`)|~{3,}+)(.*)")
_RULE = regex.compile(r"[-=*_|:\s]*+")
_CELL_BORDER = regex.compile(r"(?<!\\)\|")
_SHORTEST_WRAP = 40  # columns: a shorter line was ended on purpose

_LINK = regex.compile(
    r"!?\[(?P<label>[^\[\]]*+)\]\((?P<target>(?:[^()\[\]]++|\([^()\[\]]*+\))*+)\)"
    r"|<(?P<target>(?:https?://|mailto:|[\w.+-]++@)[^\s<>]++)>"
)
_WORD_BEFORE = regex.compile(r"(?<=[\p{L}\p{M}\p{N})>]|\d[.,])")
_WORD_AFTER = regex.compile(r"[\p{L}\p{M}\p{N}]|[.,]\d")
_INLINE_MARK = regex.compile(r"[*_~`\\&]")
# The parser is quadratic in a paragraph's length, so a very long one is read in stretches.
_STRETCH = regex.compile(r".{1,2000}(?:\s|\Z)|.{1,2000}", regex.DOTALL)
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}、。，！？ー]"
_WRAP_WITHOUT_SPACE = regex.compile(rf"(?<={_UNSPACED})\n(?={_UNSPACED})")
_JOINT = regex.compile(
    rf"(?!(?<={_UNSPACED}){_UNSPACED})(?<=[\p{{L}}\p{{M}}\p{{N}}])[\p{{L}}\p{{M}}\p{{N}}]"
    r"|(?<=\d[.,])\d|(?<=\d)[.,]\d"
)


def remove_markdown(text: str, *, keep_short_lines: bool = False) -> Iterator[str]:
    """Each paragraph, heading, item, cell and line of code. Some may be empty."""
    lines = [" ".join(line.split()) for line in text.split("\n")]
    paragraph: list[str] = []
    fence, in_item, in_table = "", False, False
    for line, following in zip(lines, [*lines[1:], ""], strict=True):
        if fence:
            if line.lstrip("> ").startswith(fence) and not line.strip(f"> {fence[0]}"):
                fence = ""
            else:
                yield line
            continue
        line, has_bullet = _without_containers(line)
        number, heading = _NUMBERED.match(line), _HEADING.fullmatch(line)
        opening, is_rule = _FENCE.match(line), _RULE.fullmatch(line)
        in_table = "|" in line and (in_table or _is_table_rule(following))
        # Within prose, a line that begins with "1984. " is only the end of a wrapped sentence.
        is_item = has_bullet or bool(number and (in_item or not paragraph or number[1] == "1"))
        stands_alone = heading or opening or is_rule or in_table
        if stands_alone or is_item or (keep_short_lines and _is_new_line(paragraph, line)):
            yield _inline("\n".join(paragraph))
            paragraph, in_item = [], is_item

        if opening:
            fence = opening[1]
            yield opening[2].strip("~ ")  # "~~~ The End ~~~" is prose
        elif heading:
            yield _inline(heading[1])
        elif in_table and not is_rule:
            yield from map(_inline, _CELL_BORDER.split(line))
        elif not is_rule:
            paragraph.append(line)
    yield _inline("\n".join(paragraph))


def _without_containers(line: str) -> tuple[str, bool]:
    """Without its quote marks and bullets, and whether it had a bullet."""
    marks = _CONTAINERS.match(line)
    assert marks  # the pattern matches an empty string too
    return line[marks.end() :], bool(marks["bullet"])


def _is_table_rule(line: str) -> bool:
    return "|" in line and "-" in line and bool(_RULE.fullmatch(line.lstrip("> ")))


def _is_new_line(paragraph: list[str], line: str) -> bool:
    if not paragraph or line[:1].islower():
        return False
    return len(paragraph[-1]) + len(regex.findall(_UNSPACED, paragraph[-1])) < _SHORTEST_WRAP


def _inline(text: str) -> str:
    text = _LINK.sub(_unlinked, _WRAP_WITHOUT_SPACE.sub("", text))
    return "".join(_without_emphasis(stretch) for stretch in _STRETCH.findall(text))


def _unlinked(link: regex.Match[str]) -> str:
    """A link's label and address, with a space toward any word that touches the link."""
    words = " ".join(filter(None, (link["label"], link["target"])))
    before = _WORD_BEFORE.match(link.string, link.start())
    after = _WORD_AFTER.match(link.string, link.end())
    return (" " if before else "") + words + (" " if after else "")


def _without_emphasis(text: str) -> str:
    """A pair of marks stays if removing one would join two words or numbers, as in 2**10."""
    if not _INLINE_MARK.search(text):
        return text
    tokens = _parser().parseInline(text)[0].children or []
    # Each piece is text, with None, or a mark, with a number that it shares with its partner.
    pieces: list[tuple[str, int | None]] = []
    opened: list[int] = []
    for index, token in enumerate(tokens):
        if token.nesting > 0:
            opened.append(index)
            pieces.append((token.markup, index))
        elif token.nesting < 0:
            pieces.append((token.markup, opened.pop()))
        elif token.type == "code_inline":
            pieces += [(token.markup, index), (token.content, None), (token.markup, index)]
        else:
            pieces.append((token.content, None))

    bare = "".join(piece for piece, pair in pieces if pair is None)
    kept: set[int | None] = {None}
    offset = 0
    for piece, pair in pieces:
        if pair is None:
            offset += len(piece)
        elif _JOINT.match(bare, offset):
            kept.add(pair)
    return "".join(piece for piece, pair in pieces if pair in kept)


@cache
def _parser() -> "MarkdownIt":
    from markdown_it import MarkdownIt

    rules = ["emphasis", "strikethrough", "backticks", "escape", "entity"]
    return MarkdownIt("zero").enable(rules)
