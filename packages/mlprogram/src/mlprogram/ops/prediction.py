"""The last step of a classifier or a detector."""

from typing import Any

import numpy as np

from mlprogram.ops.registry import Arrays, op
from mlprogram.types import Array


@op
def classify(probabilities: Array, classes: Array) -> tuple[Array, dict[Any, float]]:
    scores = dict(zip(classes.tolist(), probabilities.reshape(-1).tolist(), strict=True))
    return classes[probabilities.argmax()], scores


@op
def non_maximum_suppression(
    boxes: Array,
    scores: Array,
    iou_threshold: float,
    max_boxes: int,
    score_threshold: float | None = None,
    per_class_suppression: bool = False,
) -> Arrays:
    """boxes: [batch, n, (x, y, width, height)] about their centres, scores: [batch, n, classes].

    From iOS 17 the n boxes lie on the last axis, and there is no threshold and no count.
    """
    if score_threshold is None:
        boxes, scores = boxes.swapaxes(1, 2), scores.swapaxes(1, 2)
    indices = np.full((len(boxes), max_boxes), -1)
    for row, candidates, marks in zip(indices, boxes, scores, strict=True):
        best = marks.max(-1)
        classes = marks.argmax(-1) if per_class_suppression else np.zeros(len(marks))
        waiting = np.argsort(-best, kind="stable")
        # Core ML keeps the best box even if it is below the threshold.
        if score_threshold is not None:
            waiting = waiting[: max(1, np.count_nonzero(best > score_threshold))]
        for place in range(max_boxes):
            if not waiting.size:
                break
            row[place], waiting = waiting[0], waiting[1:]
            overlaps = _overlap(candidates[row[place]], candidates[waiting]) > iou_threshold
            waiting = waiting[~(overlaps & (classes[waiting] == classes[row[place]]))]

    found = indices[..., None] >= 0
    boxes = np.where(found, np.take_along_axis(boxes, indices[..., None], 1), 0)
    scores = np.where(found, np.take_along_axis(scores, indices[..., None], 1), 0)
    if score_threshold is None:
        return boxes.swapaxes(1, 2), scores.swapaxes(1, 2), indices
    return boxes, scores, indices, found.sum((1, 2))


def _overlap(box: Array, others: Array) -> Array:
    """Intersection over union."""
    low = np.maximum(box[:2] - box[2:] / 2, others[:, :2] - others[:, 2:] / 2)
    high = np.minimum(box[:2] + box[2:] / 2, others[:, :2] + others[:, 2:] / 2)
    shared = np.maximum(high - low, 0).prod(-1)
    return shared / (box[2:].prod() + others[:, 2:].prod(-1) - shared)
