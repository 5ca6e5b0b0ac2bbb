"""Holds the ids that start a prompt and end a reply, in the app's config, to the checkpoint's."""

from collections.abc import Collection
from pathlib import Path

import numpy as np

from coreml_model_kit.checkpoint import read_optional


def stated_stops(folder: Path) -> set[int]:
    """The ids at which a checkpoint's configs say that a reply ends."""
    configs = (read_optional(folder / name) for name in ("generation_config.json", "config.json"))
    stated = (id for each in configs for id in np.ravel(each.get("eos_token_id", [])).tolist())
    return {id for id in stated if id is not None}


def stop_agreement(found: Collection[int], wanted: set[int], added: Collection[int]) -> float:
    """1 if every `wanted` id is found. An app may stop at other `added` tokens, but at no word."""
    judged = wanted | {id for id in found if id not in added}
    return len(wanted.intersection(found)) / len(judged) if judged else 1.0
