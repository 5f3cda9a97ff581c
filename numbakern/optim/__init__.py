"""Drop-in optimizers that update a whole model in one pass over memory."""

import sys

from .convert import fuse
from .in_backward import step_in_backward
from .rules import adagrad, adam, sgd
from .rules.adagrad import FusedAdagrad
from .rules.adam import FusedAdam, FusedAdamW
from .rules.lion import FusedLion
from .rules.rmsprop import FusedRMSprop
from .rules.rowwise_adagrad import FusedRowwiseAdagrad
from .rules.sgd import FusedSGD
from .rules.sparse_adam import FusedSparseAdam

for _module in (adagrad, adam, sgd):  # where released pickles look for the classes
    sys.modules[_module.__name__.replace(".rules", "")] = _module

__all__ = [
    "FusedAdagrad",
    "FusedAdam",
    "FusedAdamW",
    "FusedLion",
    "FusedRMSprop",
    "FusedRowwiseAdagrad",
    "FusedSGD",
    "FusedSparseAdam",
    "fuse",
    "step_in_backward",
]
