"""Upstream's clean-up of punctuation and spacing, for text that is already free of Markdown."""

import unicodedata

import regex

_CJK = r"[\u3400-\u4dbf\u4e00-\u9fff\u3040-\u30ff]"
_WIDE_STOPS = "，。！？；：、"
_CLOSERS = "\"')]}）】》〉」』”’"

# Addresses, handles and file names keep their marks. A private character stands in for each.
_PLACEHOLDER = "\ue000"
_UNSPEAKABLE = regex.compile(r"\p{Co}")
_TOKEN = regex.compile(
    r"https?://[^\s，。！？；、）】》〉」』]++"
    r"|(?<![A-Za-z0-9_])(?:"
    r"[A-Za-z0-9._%+-]{1,64}+@[A-Za-z0-9-]++(?:\.[A-Za-z0-9-]++)++"
    r"|@[A-Za-z0-9_]{1,32}|[ur]/[A-Za-z0-9_]++|#[^\s#]++"
    r"|\.[._-]{0,64}+[A-Za-z0-9][A-Za-z0-9._-]*+"
    r"|(?P<word>[A-Za-z0-9][A-Za-z0-9_./+:-]*+))"
)
_FILE_NAME = regex.compile(r"(?=.*[A-Za-z]).*[./+:-]")
_ARROW = regex.compile(r" ?(?:<[-=]++>?|(?<![-=])[-=]++>|[→←↔⇒⇐⇔⟶⟵⟷⟹⟸⟺↦↤↪↩]) ?")
_GROUPED = regex.compile(r"(?<!\w)\d{1,3}(?:_\d{3})++(?!\w)")
_LATIN_RUN = regex.compile(rf"{_PLACEHOLDER}|[A-Za-z0-9][A-Za-z0-9./+:-]*+")
_AT_CJK, _AFTER_CJK = regex.compile(_CJK), regex.compile(f"(?<={_CJK})")

_NEEDLESS_SPACE = regex.compile(
    rf"(?<={_CJK}) (?={_CJK}|\d)|(?<=\d) (?={_CJK})"
    rf"| (?=[{_WIDE_STOPS}”’」』】）》])|(?<=[{_WIDE_STOPS}（【「『《“‘]) "
    r"| (?=[;!?]|[,.](?!\d))"
)
_BRACKETS = [
    regex.compile(rf"[{left}]([^{left}{right}]++)[{right}]")
    for left, right in ((r"\[", r"\]"), ("{", "}"), ("【〖『「", "】〗』」"))
]
_LONE_TITLE = regex.compile(
    rf"(?<=^|[。！？!?；;] ?)《([^《》]++)》(?= ?(?:$|[{_PLACEHOLDER}。！？!?；;，,]|[—–―-]{{2}}))"
)
_BREAK = regex.compile(r" ?[—–―-]{2,}+ ?|\.{3,}+|…{2,}+")
_RUN = regex.compile(r"[。．]{2,}+|[，,]{2,}+|[!?！？]{2,}+")


def clean_up(text: str) -> str:
    """Each line becomes a sentence. A space follows it, unless it ends in a full-width mark."""
    lines = filter(None, map(_clean_line, _UNSPEAKABLE.sub(" ", text).split("\n")))
    return "".join(line if line[-1] in _WIDE_STOPS else f"{line} " for line in lines).rstrip()


def _space_out(text: str) -> str:
    """No space within Chinese or Japanese or before punctuation, and one beside a Latin word."""
    text = _NEEDLESS_SPACE.sub("", " ".join(text.split()))
    return _LATIN_RUN.sub(_spaced_from_cjk, text)


def _clean_line(line: str) -> str:
    protected: list[str] = []

    def protect(token: regex.Match[str]) -> str:
        if token["word"] and not _FILE_NAME.match(token[0]):
            return token[0]
        protected.append(token[0])
        return _PLACEHOLDER

    line = _TOKEN.sub(protect, _ARROW.sub("，", line))
    line = _GROUPED.sub(lambda number: number[0].replace("_", ","), line)  # 1_000 is one number
    line = _space_out(line.replace("_", " "))
    for brackets in _BRACKETS:
        line = brackets.sub(lambda inner: f'"{inner[1].strip()}"', line)
    line = _BREAK.sub("。", _LONE_TITLE.sub(r"\1", line))
    line = _space_out(_RUN.sub(_single, line))
    tokens = iter(protected)
    line = regex.sub(_PLACEHOLDER, lambda _: next(tokens), line)

    last = line.rstrip(_CLOSERS)[-1:]
    return line if not line or (last and unicodedata.category(last)[0] == "P") else line + "。"


def _spaced_from_cjk(run: regex.Match[str]) -> str:
    if run[0] != _PLACEHOLDER and not any(map(str.isalpha, run[0])):
        return run[0]
    before, after = _AFTER_CJK.match(run.string, run.start()), _AT_CJK.match(run.string, run.end())
    return (" " if before else "") + run[0] + (" " if after else "")


def _single(run: regex.Match[str]) -> str:
    """One of each mark in the run, at full width."""
    marks = {"。": "。．", "，": "，,", "？": "？?", "！": "！!"}
    return "".join(wide for wide, kinds in marks.items() if any(c in run[0] for c in kinds))
