"""Where an activation has a kink, rounding may put a hidden value on its other side."""

import torch

# Several times what rounding moves a hidden value of about 1.
REACH = {torch.float32: 3e-6, torch.bfloat16: 3e-4, torch.float16: 3e-4}


def jumps(exact_gradient, w, dtype):
    """How far each token's `exact_gradient(w)` may jump for that reason, over its size."""

    def moved(step):
        zeros = torch.zeros(w.w1.shape[:2], dtype=torch.float64)
        biases = {"bias1": w.bias1, "bias3": w.bias3}
        return w._replace(**{k: zeros + step + (0 if b is None else b) for k, b in biases.items()})

    below, above = (exact_gradient(moved(sign * REACH[dtype])).double() for sign in (-1, 1))
    return 1.5 * (above - below).norm(dim=1) / torch.maximum(above.norm(dim=1), below.norm(dim=1))
