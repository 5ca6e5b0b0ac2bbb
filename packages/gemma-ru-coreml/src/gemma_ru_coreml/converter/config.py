"""A Gemma 4 text model, in the chunks that the published card has."""

from itertools import pairwise

from coreml_model_kit.converter import Gemma4Config
from gemma_ru_coreml.contract import CHUNKS


class Config(Gemma4Config):
    def chunks(self) -> list[range]:
        """Each chunk's layers. A border lies where sharing begins, so later ones need no state."""

        def split(start: int, stop: int, parts: int) -> list[int]:
            return [start - (start - stop) * part // parts for part in range(parts)]

        first, end = self.first_shared, len(self.kinds)
        stateless = min(CHUNKS // 2, end - first)
        borders = [*split(0, first, CHUNKS - stateless), *split(first, end, stateless), end]
        return [range(start, stop) for start, stop in pairwise(borders)]

    def _check_layers(self) -> None:
        if len(self.kinds) < CHUNKS:
            raise ValueError(f"expected at least {CHUNKS} layers")
        super()._check_layers()
