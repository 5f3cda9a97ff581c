"""Adam and the mixture-of-experts layer on your own numpy arrays, from Python or `@njit` code.

A CPU tensor's view, `np.from_dlpack(tensor.detach())`, copies nothing. Each function checks its
arguments and calls the loops of the torch API, on the same threads and with the same bits. The
maths is compiled without fast-math, so NaN and inf travel as in IEEE 754.
"""

from .adam import adam_step
from .moe import moe_feed_forward, quantize

__all__ = ["adam_step", "moe_feed_forward", "quantize"]
