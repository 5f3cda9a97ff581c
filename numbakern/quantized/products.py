"""What the matmul kernels are told: a stack of int8 matrices, and which rows meet which."""

from typing import Annotated, Any, NamedTuple

from ..codegen import Bytes, Floats, Integers, inline
from ..codegen.records import layout

MAX_TOKENS = 132  # in one product: weights are read once for this many, whose sums fit the stack


class Matrices(NamedTuple):
    """codes [E, N, K] with scales [E, N] and perhaps a bias [E, N]. Strides count elements."""

    codes: Bytes
    expert_stride: int
    row_stride: int
    scales: Floats
    scales_stride: int
    bias: Floats
    bias_stride: int


class Product(NamedTuple):
    """One expert's matrix, times a few tokens."""

    codes: Bytes
    row_stride: int
    scales: Floats
    bias: Floats
    inputs: Integers  # for each token, the offset of its row among the job's inputs
    tokens: int
    out: Floats  # the first token's row; the others follow


PRODUCT_BYTES = layout(Product).size


class MatmulJob(NamedTuple):
    products: Annotated[Any, Product]
    rows: int  # N
    channels: int  # K
    inputs: Bytes
    out_stride: int
    task_size: int  # a task is this many outputs of each token of one product
    tasks_per_product: int


def most_products(tokens: int, experts: int) -> int:
    """A bound on what `list_products` adds."""
    return min(tokens, experts) + tokens // MAX_TOKENS


@inline
def list_products(
    products: Any, matrices: Any, starts: Any, experts: int, inputs: Any, out: Any, out_stride: int
) -> int:
    """Fill `products`, where expert e has tokens starts[e] to starts[e + 1]. Returns how many."""
    count = 0
    for expert in range(experts):
        first, end = starts[expert], starts[expert + 1]
        while first < end:
            tokens = (end - first) // ((end - first + MAX_TOKENS - 1) // MAX_TOKENS)
            products[count] = Product(
                matrices.codes + expert * matrices.expert_stride,
                matrices.row_stride,
                matrices.scales + expert * matrices.scales_stride,
                matrices.bias + expert * matrices.bias_stride,
                inputs + first,
                tokens,
                out + first * out_stride,
            )
            first += tokens
            count += 1
    return count
