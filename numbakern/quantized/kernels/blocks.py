"""The matmul of the block formats: which of its two kernels takes a batch."""

from ...codegen import Task, inline, specialised
from ..formats import WeightFormat
from .direct import direct
from .packing import Packing
from .panels import panels
from .products import Product, as_task

MAX_DIRECT_TOKENS = 3  # for more, decoding a panel costs less than decoding for each


@specialised
def few_tokens_kernel(format: WeightFormat, packing: Packing) -> Task:
    """For calls whose batches are all small, so that decoding does not wait for the other."""
    return as_task(direct(format, packing))


@specialised
def blocks_kernel(format: WeightFormat, packing: Packing) -> Task:
    few, many = direct(format, packing), panels(format, packing)

    @inline
    def multiply(product: Product) -> None:
        if product.tokens <= MAX_DIRECT_TOKENS:
            few(product)
        else:
            many(product)

    return as_task(multiply)
