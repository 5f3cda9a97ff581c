"""compressed-tensors' symmetric W4A16: eight codes to an int32, and a scale for each group."""

from .record import Apart, WeightFormat, packed

W4A16 = tuple(
    WeightFormat(
        f"W4A16_{group or 'row'}", 8, 4, codes=(packed(4, 0, 1),), zero=8, scale=Apart(group)
    )
    for group in (32, 64, 128, 0)
)
