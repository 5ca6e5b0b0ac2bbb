"""zenz's tokenizer, in which every added token is a marker."""

from pathlib import Path

from coreml_model_kit.runtime import Tokenizer as SharedTokenizer
from zenz_coreml.contract import END_TOKEN


class Tokenizer(SharedTokenizer):
    """`end_id` is the bundle's, where it states one."""

    def __init__(self, path: Path, end_id: int | None = None) -> None:
        super().__init__(path)
        self.reserve(self.added)
        self.end_id = self.marker(END_TOKEN) if end_id is None else end_id
