"""The most ops that each graph of a model's stand-in may have, in any of its functions.

More ops give the same results, so nothing else notices them, yet a device compiles and runs each.
A cap is the count when it was set, rounded up to a multiple of five. Raise one only for a reason.
"""

from fnmatch import fnmatchcase

import bundle_spec
import mlprogram

# A key is a pattern for the names of graphs in bundle.json.
CAPS = {
    "zenz": {"stateful-*": 105, "stateless-*": 70},
    "gemma-ru": {"*1": 180, "*2": 155, "*3": 110, "*4": 120, "*head": 5},
    "moss-tts": {"Global*": 120, "Local*": 75, "CodecEncoder": 455, "CodecDecoder": 340},
    "omnivoice": {"step": 185, "decoder": 440},
    "llm": {"chunk1": 170, "head": 5},
}


def misfits(bundle, caps):
    """Each graph that has no cap, is over it, or is so far under it that it guards nothing."""
    for name, graph in bundle_spec.Session(bundle).manifest["graphs"].items():
        costs = mlprogram.count_cost(bundle / graph["formats"]["mlpackage"])
        ops = max(cost.ops for cost in costs.values())
        cap = next((cap for pattern, cap in caps.items() if fnmatchcase(name, pattern)), None)
        if cap is None:
            yield f"{name} has {ops} ops, and no cap in tests/op_caps.py"
        elif ops > cap:
            yield f"{name} has {ops} ops, over its cap of {cap} in tests/op_caps.py"
        elif ops < 0.9 * cap - 5:
            yield f"{name} has only {ops} ops: lower its cap of {cap} in tests/op_caps.py"
