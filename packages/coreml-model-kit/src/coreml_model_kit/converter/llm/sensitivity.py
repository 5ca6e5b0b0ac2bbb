"""How much the rounding of each matrix changes the model's predictions, by forward passes alone.

For each block, a copy of the stream takes on that block's errors and no others, and is carried to
the head. Its KL is shared among the block's matrices, by how far each alone moves the stream.
"""

from collections.abc import Mapping

import numpy as np

from bundle_spec.metrics import kl_divergence
from coreml_model_kit.converter.llm.architecture import Block
from coreml_model_kit.converter.llm.forward import Forward, Stream, product
from coreml_model_kit.llm_names import HIDDEN, LM_HEAD
from coreml_model_kit.soft_cap import soft_cap
from mlprogram.types import Array

_LIKELY_TOKENS = 32  # KL is taken over these, which spares a product with the whole head
_TINY = 1e-30


class Sensitivity:
    """Give it each block in turn. `ids` [texts, T] must not be among those calibrated on."""

    def __init__(self, forward: Forward, ids: Array) -> None:
        self._forward, self._texts = forward, len(ids)
        # Along the axis of texts: the exact stream, then one for each block so far.
        self._streams = forward.begin(ids)
        self._shares: list[dict[str, float]] = []

    def add(self, block: Block, exact: Mapping[str, Array], rounded: Mapping[str, Array]) -> None:
        def run(stream: Stream, changed: Mapping[str, Array]) -> Stream:
            return self._forward.run(
                block, stream, lambda n, x: product(x, changed.get(n, exact[n]))
            )

        before = {name: each[: self._texts] for name, each in self._streams.items()}
        self._streams = run(self._streams, {})
        if not rounded:
            return
        after, moves = self._streams[HIDDEN][: self._texts], {}
        sizes = np.square(after).sum(-1) + _TINY
        for name, weight in rounded.items():
            errors = np.square(run(before, {name: weight})[HIDDEN] - after).sum(-1)
            moves[name] = float((errors / sizes).sum()) + _TINY
        self._shares.append({name: move / sum(moves.values()) for name, move in moves.items()})
        for name, each in run(before, rounded).items():
            self._streams[name] = np.concatenate([self._streams[name], each])

    def measure(self) -> dict[str, float]:
        """The KL that each matrix adds."""
        forward, weights = self._forward, self._forward.architecture.weights
        rows, width = weights.shapes[LM_HEAD]
        hidden = forward.finish(self._streams).reshape(len(self._shares) + 1, -1, width)
        head = weights.rows(LM_HEAD, np.arange(rows))
        likely = np.argsort(-np.hstack([hidden[0] @ block.T for block in head]))[:, :_LIKELY_TOKENS]
        ids, places = np.unique(likely, return_inverse=True)
        kept = np.concatenate(list(weights.rows(LM_HEAD, ids)))[places.reshape(likely.shape)]
        logits = np.einsum("sth,tkh->stk", hidden, kept)
        expected, *others = soft_cap(logits, forward.architecture.logit_cap)
        return {
            name: share * float(kl_divergence(found, expected).mean())
            for shares, found in zip(self._shares, others, strict=True)
            for name, share in shares.items()
        }
