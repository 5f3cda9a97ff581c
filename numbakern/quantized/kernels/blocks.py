"""The matmul of the block formats: which of its two kernels takes a batch."""

from ...codegen import TARGET, Task, inline, specialised
from ..formats import WeightFormat
from .direct import direct
from .packing import Packing
from .panels import panels
from .products import Product, as_task

WIDE = 4 if TARGET.registers == 32 else 2  # tokens whose sums fit the registers beside a span
MAX_DIRECT_TOKENS = 2 * WIDE  # for more, decoding a panel costs less than decoding again and again


@specialised
def one_token_kernel(format: WeightFormat, packing: Packing) -> Task:
    """For calls of one token, which so need not wait for the rest to compile."""
    single = direct(format, packing, 1)

    @inline
    def multiply(product: Product) -> None:
        for token in range(product.tokens):  # more than one if it chose an expert twice
            single(product, token)

    return as_task(multiply)


@specialised
def blocks_kernel(format: WeightFormat, packing: Packing) -> Task:
    single, pair, wide = (direct(format, packing, width) for width in (1, 2, WIDE))
    many = panels(format, packing)

    @inline
    def multiply(product: Product) -> None:
        if product.tokens > MAX_DIRECT_TOKENS:
            many(product)
            return
        for token in range(0, product.tokens, WIDE):
            if product.tokens - token > 2:
                wide(product, token)
            elif product.tokens - token == 2:
                pair(product, token)
            else:
                single(product, token)

    return as_task(multiply)
