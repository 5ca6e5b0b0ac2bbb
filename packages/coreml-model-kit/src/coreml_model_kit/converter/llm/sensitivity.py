"""How much the rounding of each matrix changes the model's predictions, by forward passes alone.

For each block, a copy of the stream takes on that block's errors and no others, and is carried to
the head. Its KL is shared among the block's matrices, by how far each alone moves the stream.
"""

from collections.abc import Mapping

import numpy as np

from bundle_spec.metrics import kl_divergence
from coreml_model_kit.converter.compression.forms import Matrix, cut, to_dense
from coreml_model_kit.converter.compression.journal import Arrays
from coreml_model_kit.converter.llm.architecture import Block
from coreml_model_kit.converter.llm.forward import Forward, Stream, product
from coreml_model_kit.llm_names import HIDDEN, LM_HEAD, TOKEN_EMBEDDING
from coreml_model_kit.soft_cap import soft_cap
from mlprogram.types import Array

_LIKELY_TOKENS = 32  # KL is taken over these, which spares a product with the whole head
_TINY = 1e-30


class Sensitivity:
    """Give it each block in turn. `ids` [texts, T] must not be among those calibrated on.

    `streams` and `shares` are all that it has gathered, and can be set to go on from there.
    """

    def __init__(self, forward: Forward, ids: Array) -> None:
        self._forward, self._ids = forward, ids
        # Along the axis of texts: the exact stream, then one for each block so far.
        self.streams = forward.begin(ids)
        self.shares: Arrays = {}  # for each matrix, its block's stream and its share of that KL

    def add(self, block: Block, exact: Mapping[str, Array], rounded: Mapping[str, Array]) -> None:
        def run(stream: Stream, changed: Mapping[str, Array]) -> Stream:
            return self._forward.run(
                block, stream, lambda n, x: product(x, changed.get(n, exact[n]))
            )

        texts = len(self._ids)
        before = {name: each[:texts] for name, each in self.streams.items()}
        self.streams = run(self.streams, {})
        if not rounded:
            return
        after, moves = self.streams[HIDDEN][:texts], {}
        sizes = np.square(after).sum(-1) + _TINY
        for name, weight in rounded.items():
            errors = np.square(run(before, {name: weight})[HIDDEN] - after).sum(-1)
            moves[name] = float((errors / sizes).sum()) + _TINY
        number, total = len(self.streams[HIDDEN]) // texts, sum(moves.values())
        self.shares |= {name: np.array([number, move / total]) for name, move in moves.items()}
        for name, each in run(before, rounded).items():
            self.streams[name] = np.concatenate([self.streams[name], each])

    def measure(self, head: Matrix | None = None, *, is_table: bool = False) -> dict[str, float]:
        """The KL that each matrix adds, and a rounded `head` too, which may be the token table."""
        forward, weights = self._forward, self._forward.architecture.weights
        rows, width = weights.shapes[LM_HEAD]
        hidden = forward.finish(self.streams).reshape(-1, self._ids.size, width)
        blocks = weights.rows(LM_HEAD, np.arange(rows))
        scores = np.hstack([hidden[0] @ block.T for block in blocks])
        likely = np.argsort(-scores)[:, :_LIKELY_TOKENS]
        ids, places = np.unique(likely, return_inverse=True)

        def logits(states: Array, kept: Array) -> Array:
            found = np.einsum("...th,tkh->...tk", states, kept[places.reshape(likely.shape)])
            return soft_cap(found, forward.architecture.logit_cap)

        each = logits(hidden, np.concatenate(list(weights.rows(LM_HEAD, ids))))
        divergences = [float(kl_divergence(found, each[0]).mean()) for found in each]
        result = {name: share * divergences[int(n)] for name, (n, share) in self.shares.items()}
        if head is not None:
            states = self._from_table(head).reshape(-1, width) if is_table else hidden[0]
            found = logits(states, to_dense(cut(head, ids)))
            result[LM_HEAD] = float(kl_divergence(found, each[0]).mean())
        return result

    def _from_table(self, head: Matrix) -> Array:
        """The head's input, if the exact layers start from its rounded rows."""
        forward = self._forward
        rows = forward.architecture.as_token_rows(to_dense(cut(head, self._ids.ravel())))
        stream = forward.begin(self._ids) | {TOKEN_EMBEDDING: rows.reshape(*self._ids.shape, -1)}
        for block in forward.blocks:
            stream = forward.run(block, stream, forward.multiply)
        return forward.finish(stream)
