"""Which type a tensor is written in."""

# Those that the gguf package can round to. It has no quantiser for the K types.
FLOATS = ("F32", "F16", "BF16")
TYPES = (*FLOATS, "Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0")


def is_type(name: str) -> bool:
    import gguf  # the command line lists `TYPES` even where this is not installed

    return name in gguf.GGMLQuantizationType.__members__


def sizes(type: str) -> tuple[int, int]:
    """The weights in a block, and its bytes."""
    import gguf

    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type]]


def finer_than(type: str) -> str:
    """The default for a tensor that an adapter changes.

    Most of an adapter's changes are smaller than a step of the weights' own type. Rounded to that
    type again, the weights would go back to where they were.
    """
    block, block_bytes = sizes(type)
    return "Q8_0" if block_bytes < block else "F32" if type == "F32" else "F16"


def fitting(type: str, channels: int) -> str:
    """A row is whole blocks."""
    return "F16" if channels % sizes(type)[0] else type
