"""How far an array is from a reference. NaN on either side gives a figure that fails any bound."""

import numpy as np

from mlprogram.types import Array


def cosine(found: Array, expected: Array) -> float:
    """Over all elements. Two arrays of zeros count as equal."""
    a, b = _wide(found).ravel(), _wide(expected).ravel()
    norms = np.linalg.norm(a) * np.linalg.norm(b)
    return float(np.array_equal(a, b)) if norms == 0 else float(a @ b / norms)


def max_error(found: Array, expected: Array) -> float:
    return float(np.abs(_wide(found) - _wide(expected)).max(initial=0))


def agreement(found: Array, expected: Array) -> float:
    """The share of elements that are equal."""
    return float(np.mean(found == expected))


def snr_db(found: Array, expected: Array) -> float:
    """Signal to noise ratio, capped at 300 dB so that it stays finite."""
    signal = np.square(_wide(expected)).sum()
    noise = np.square(_wide(found) - _wide(expected)).sum()
    return float(10 * np.log10(signal / np.maximum(noise, signal * 1e-30)))


def log_softmax(logits: Array) -> Array:
    shifted = _wide(logits) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def kl_divergence(found: Array, expected: Array) -> Array:
    """KL(expected || found) in nats. Logits: [..., vocabulary] -> [...]."""
    reference = log_softmax(expected)
    weights, gaps = np.exp(reference), np.zeros_like(reference)
    # A token that the reference rules out adds nothing, even where both logits are -inf.
    np.subtract(reference, log_softmax(found), out=gaps, where=weights != 0)
    return (weights * gaps).sum(-1)


def _wide(array: Array) -> Array:
    return np.asarray(array, np.float64)
