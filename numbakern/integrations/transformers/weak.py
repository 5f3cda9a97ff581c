"""A function of a module that the module itself can hold."""

import weakref
from collections.abc import Callable
from typing import Any


class WeakCall:
    """`partial(function, module)`, but with no cycle that would keep weights alive after `del`.

    In a copy or a pickle of the module, it calls the function on that copy.
    """

    def __init__(self, function: Callable[[Any], None], module: Any) -> None:
        self.function = function
        self.module = (lambda: None) if module is None else weakref.ref(module)

    def __call__(self) -> None:
        if (module := self.module()) is None:
            raise ReferenceError("the module that this belongs to is gone; keep a reference to it")
        self.function(module)

    def __reduce__(self) -> Any:
        return WeakCall, (self.function, self.module())
