"""The faults that the `numpy-fp16` engine watches for. Their ids are stable."""

from mlprogram import citations
from mlprogram.findings import Rule

FAULTS: dict[str, Rule] = {}


def _fault(id: str, message: str, *, cure: str, source: str) -> Rule:
    FAULTS[id] = Rule(id=id, severity="error", message=message, cure=cure, source=source)
    return FAULTS[id]


OVERFLOW = _fault(
    "fp16-overflow",
    "a value is too large for fp16, and becomes infinite",
    cure="Scale the operand down and undo the scale later. In a norm, with s = max(|x|, 1), "
    "divide x by s and epsilon by s twice; before exp, subtract the maximum.",
    source=citations.ANE_GUIDE,
)
DIVISION_BY_ZERO = _fault(
    "fp16-division-by-zero",
    "a divisor is zero in fp16, and the result is infinite",
    cure="Add at least 6e-8 to it first: a smaller epsilon, such as rsqrt's own, rounds to zero.",
    source=citations.COREMLIT,
)
LOG_OF_ZERO = _fault(
    "fp16-log-of-zero",
    "log(0) gives -45440 on the Neural Engine, and minus infinity elsewhere",
    cure="Write log-softmax as z - log(sum(exp(z))) with z = x - max(x). Otherwise add at least "
    "6e-8 before the log.",
    source=citations.coremltools_issue(2728),
)
PRODUCT_OVERFLOW = _fault(
    "ane-product-overflow",
    "a product or one of its partial sums reaches 32768, where the Neural Engine overflows",
    cure="Scale an operand down by a power of two, and the result up again. In attention, scale "
    "the queries before the product.",
    source=citations.ANE_GUIDE,
)
LOG_SUM_EXP_RANGE = _fault(
    "ane-log-sum-exp-range",
    "the Neural Engine's log-sum-exp does not subtract the maximum, and its sum leaves fp16",
    cure="Write out max, sub, exp, sum and log.",
    source=citations.coremltools_issue(2690),
)
SOFTPLUS_RANGE = _fault(
    "ane-softplus-range",
    "the Neural Engine's softplus drops to 0 above 10.4",
    cure="Write it as relu(x) + log(1 + exp(-|x|)).",
    source=citations.coremltools_issue(2687),
)
SLICE_OVERFLOW = _fault(
    "ane-slice-overflow",
    "on M1 and A14 chips, a last-axis slice with a nonzero start makes values above 4094 infinite",
    cure="Slice another axis, or slice before the values grow or after they are normalised.",
    source=citations.ANE_GUIDE,
)
HIDDEN_NAN = _fault(
    "ane-hidden-nan",
    "a NaN arises, which the Neural Engine would hide as 0 or infinity",
    cure="Mend any earlier fault first. Then use a finite mask such as -1e4, never mask a whole "
    "row, and clamp before sqrt and log.",
    source=citations.ANE_GUIDE,
)
COARSE_ANGLE = _fault(
    "fp16-coarse-angle",
    "angles are so large that fp16's steps scramble their sines",
    cure="Keep the phase within one turn as it grows, compute it in fp32, or pass in the sines.",
    source=citations.KOKORO,
)
COARSE_SCORES = _fault(
    "fp16-coarse-scores",
    "a softmax's scores are so large that fp16's steps decide its result",
    cure="Take away what a row's scores have in common before they are formed. In attention, "
    "subtract the keys' mean from the keys.",
    source=citations.TYPED_EXECUTION,
)
LOST_INTEGER = _fault(
    "fp16-lost-integer",
    "a whole number that is used as an index or a position rounds to another",
    cure="fp16 counts exactly only to 2048. Keep ids, positions and counts in int32.",
    source=citations.TYPED_EXECUTION,
)
UNDERFLOW = _fault(
    "fp16-underflow",
    "a whole tensor is too small for fp16, and the next op scales up what is left of it",
    cure="Scale it up before it is rounded, or join the two steps into one.",
    source=citations.TYPED_EXECUTION,
)
CAST_OVERFLOW = _fault(
    "cast-overflow",
    "a value is cast to an integer type that cannot hold it",
    cure="Cast to int32, or clamp first. If the converter chose the type, convert without its "
    "add_int16_cast pass.",
    source=citations.COREMLTOOLS,
)
THIN_HEADROOM = FAULTS["fp16-thin-headroom"] = Rule(
    id="fp16-thin-headroom",
    severity="warning",
    message="a value fits, but would overflow if another input made it four times as large",
    cure="Try longer and stranger inputs, or scale it down: `coreml-bundle fix` does that.",
    source=citations.ANE_GUIDE,
)
