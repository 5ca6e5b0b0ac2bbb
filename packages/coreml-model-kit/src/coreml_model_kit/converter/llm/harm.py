"""How much the rounding of each matrix changes the model's predictions, by forward passes alone.

For each block, a copy of the stream takes on that block's errors and no others, and is carried to
the head. Its KL is shared among the block's matrices, by how far each alone moves the stream.
"""

from collections.abc import Mapping

import numpy as np

from bundle_spec.internal import kl_divergence
from coreml_model_kit.converter.llm.network import Network
from coreml_model_kit.llm_names import LM_HEAD
from mlprogram.types import Array

_LIKELY_TOKENS = 32  # KL is taken over these, which spares a product with the whole head


class Harms:
    """Give it each block in turn. `ids` [texts, T] must not be among those calibrated on."""

    def __init__(self, network: Network, ids: Array) -> None:
        self._network, self._texts = network, len(ids)
        self._streams = network.embed(ids)  # the exact one, then one for each block so far
        self._shares: list[dict[str, float]] = []

    def add(self, block: str, exact: Mapping[str, Array], rounded: Mapping[str, Array]) -> None:
        def run(h: Array, changed: Mapping[str, Array]) -> Array:
            return self._network.run(block, h, lambda n, x: x @ changed.get(n, exact[n]).T)

        before, streams = self._streams[: self._texts], run(self._streams, {})
        after, moves = streams[: self._texts], {}
        sizes = np.square(after).sum(-1) + 1e-30
        for name, weight in rounded.items():
            moves[name] = float(
                (np.square(run(before, {name: weight}) - after).sum(-1) / sizes).sum()
            )
        self._shares.append({n: move / (sum(moves.values()) or 1) for n, move in moves.items()})
        self._streams = np.concatenate([streams, run(before, rounded)])

    def measure(self) -> dict[str, float]:
        network, (rows, width) = self._network, self._network.weights.shapes[LM_HEAD]
        hidden = network.finish(self._streams).reshape(len(self._shares) + 1, -1, width)
        head = network.weights.rows(LM_HEAD, np.arange(rows))
        likely = np.argsort(-np.hstack([hidden[0] @ block.T for block in head]))[:, :_LIKELY_TOKENS]
        ids, places = np.unique(likely, return_inverse=True)
        kept = np.concatenate(list(network.weights.rows(LM_HEAD, ids)))[
            places.reshape(likely.shape)
        ]
        expected, *others = network.cap(np.einsum("sth,tkh->stk", hidden, kept))
        return {
            name: share * float(kl_divergence(found, expected).mean())
            for shares, found in zip(self._shares, others, strict=True)
            for name, share in shares.items()
        }
