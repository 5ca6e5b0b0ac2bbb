"""How long each script takes to say, as `omnivoice.json` states it for apps.

The figures are those of k2-fsa/OmniVoice 0.2.1 (Xiaomi Corp., Apache-2.0), quirks included.
"""

from typing import Any

_CLASSES = {"punctuation": 0.5, "space": 0.2, "digit": 3.5, "mark": 0.0}
# A script's weight for one character, and the last code point of each of its ranges.
_SCRIPTS = {
    "cjk": (3.0, "312F 9FFF FAFF"),
    "hangul": (2.5, "11FF 318F A97F D7AF"),
    "kana": (2.2, "309F 30FF"),
    "ethiopic": (3.0, "137F 139F AB2F"),
    "yi": (3.0, "A4CF"),
    "indic": (
        1.8,
        "097F 09FF 0A7F 0AFF 0B7F 0BFF 0C7F 0CFF 0D7F 0DFF 0FFF 194F 19DF 1A1F 1AAF "
        "1B7F 1BBF 1BFF 1C4F 1C7F 1CCF 1CFF A82F A8DF A8FF A92F A95F A9DF AA5F AADF "
        "AAFF ABFF",
    ),
    "thai_lao": (1.5, "0EFF"),
    "khmer_myanmar": (1.8, "109F 17FF 19FF A9FF AA7F"),
    "arabic": (1.5, "077F 089F 08FF FDFF FEFF"),
    "hebrew": (1.5, "05FF"),
    "latin": (1.0, "02AF 1D7F 1DBF 1EFF A7FF AB6F FFEF"),
    "cyrillic": (1.0, "052F 1C8F A69F"),
    "greek": (1.0, "03FF"),
    "armenian": (1.0, "058F"),
    "georgian": (1.0, "10FF 1CBF"),
    "default": (
        1.0,
        "13FF 167F 169F 16FF 171F 173F 175F 177F 18AF 18FF 1DFF A4FF A63F A6FF A87F ABBF FE6F",
    ),
}


def duration_rules() -> dict[str, Any]:
    ranges = [[int(end, 16), name] for name, (_, ends) in _SCRIPTS.items() for end in ends.split()]
    return {
        "weights": {name: weight for name, (weight, _) in _SCRIPTS.items()} | _CLASSES,
        "ranges": sorted(ranges),
        "fallback_reference": {"text": "Nice to meet you.", "frames": 25},
        "low_threshold": 50,
        "boost_strength": 3,
    }
