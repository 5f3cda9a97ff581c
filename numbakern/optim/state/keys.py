"""The keys of a parameter's state that are ours, and not a rule's."""

STEP, AVERAGE = "step", "ema"
LOW_BITS, MASTER_COPY = "master_low_bits", "master_copy"
CODES, SCALES = "_codes", "_scales"  # after the name of a slot that is kept in 8 bits


def is_reserved(name: str) -> bool:
    is_ours = name in (STEP, AVERAGE, LOW_BITS, MASTER_COPY) or name.endswith((CODES, SCALES))
    return is_ours or name.startswith("_")
