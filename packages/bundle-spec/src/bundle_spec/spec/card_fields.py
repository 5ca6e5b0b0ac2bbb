"""What the Hub reads at the top of a model card."""

import re

FRONT_MATTER = re.compile(r"\s*---[ \t]*\r?\n(.*?)^---[ \t]*(?:\r?\n|\Z)", re.DOTALL | re.MULTILINE)
LANGUAGE = r"[a-z]{2,3}|multilingual|code"
HUB_MODEL = r"\w[\w.-]*/\w[\w.-]*"
