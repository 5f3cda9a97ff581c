"""Drop-in optimizers that update a whole model in one pass over memory."""

from .adagrad import FusedAdagrad
from .adam import FusedAdam, FusedAdamW
from .convert import fuse
from .in_backward import step_in_backward
from .sgd import FusedSGD

__all__ = ["FusedAdagrad", "FusedAdam", "FusedAdamW", "FusedSGD", "fuse", "step_in_backward"]
