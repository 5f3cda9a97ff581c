"""Every name of torch that the runtime uses and that it does not promise to keep.

Each is tried on import. Without one, calls take a slower path that does not need it.
"""

import ctypes
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad, profiler

Found = TypeVar("Found")
_LARGEST_TENSOR = 26 * 8  # bytes: the bound that torch asserts for its C++ object


def _attempt(find: Callable[[], Found]) -> Found | None:
    try:
        return find()
    except (AttributeError, TypeError, ValueError):
        return None


def extension_file() -> list[str]:
    return _attempt(lambda: [torch._C.__file__]) or []


def _find_tracing_test() -> Callable[[Tensor], Any]:
    keys, key = torch._C.DispatchKeySet, torch._C.DispatchKey
    # A thread always has these two. Every tracer, dispatch mode and transform adds one of its own.
    tracing_keys = ~(keys(key.BackendSelect) | keys(key.ADInplaceOrView)).raw_repr()
    has_mode, included = (
        torch._C._is_torch_function_mode_enabled,
        torch._C._dispatch_tls_local_include_set,
    )

    def needs_dispatcher(x: Tensor) -> Any:
        return (
            included().raw_repr() & tracing_keys
            or has_mode()
            or profiler._is_profiler_enabled
            or x._is_zerotensor()  # a gradient with no memory, which the dispatcher fills in
        )

    _ = profiler._is_profiler_enabled, Tensor._is_zerotensor, included().raw_repr()
    return needs_dispatcher


needs_dispatcher = _attempt(_find_tracing_test) or (lambda _: True)


def may_be_in_forward_mode() -> bool:
    return getattr(forward_ad, "_current_level", 0) >= 0


def is_in_forward_mode(tensors: tuple[Any, ...]) -> bool:
    return hasattr(forward_ad, "_current_level") or any(
        isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in tensors
    )


def is_hooked(module: nn.Module) -> bool:
    """Whether calling `module` may do more than its class's `forward`."""
    try:
        return bool(
            module._forward_hooks
            or module._forward_pre_hooks
            or module._backward_hooks
            or module._backward_pre_hooks
            or "forward" in module.__dict__
            or nn.modules.module._global_forward_hooks
            or nn.modules.module._global_forward_pre_hooks
        )
    except AttributeError:
        return True


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]


def has_global_hooks(_bare: nn.Module = nn.Identity()) -> bool:  # noqa: B008
    return is_hooked(_bare)


# A module's own tables, to be read as `module.__dict__[BUFFERS]`. Its attribute look-up would add a
# tenth to a small layer's time.
MODULES, PARAMETERS, BUFFERS = "_modules", "_parameters", "_buffers"
if not vars(nn.Module()).keys() >= {MODULES, PARAMETERS, BUFFERS}:
    raise ImportError(f"numbakern cannot read modules of torch {torch.__version__}; upgrade it")


class TensorLayout(NamedTuple):
    handle_at: int  # where in the Python object its C++ tensor lies
    keys_at: int  # and where in that its dispatch keys do: device, layout, negation, wrappers
    keys: int  # of an ordinary CPU tensor
    inference_keys: int


def _place_of(value: int, start: int, size: int) -> int:
    read = ctypes.c_uint64.from_address
    return 8 * [read(start + at).value for at in range(0, size, 8)].index(value)


def _find_tensor_layout() -> TensorLayout:
    """Look at two tensors to see where this torch keeps their handle and their keys."""
    places, keys = set(), []
    for is_inference in (False, True):
        with torch.inference_mode(is_inference):
            probe = torch.empty(1, device="cpu")
        keys.append(torch._C._dispatch_keys(probe).raw_repr())
        handle_at = _place_of(probe._cdata, id(probe), torch._C.TensorBase.__basicsize__)
        places.add((handle_at, _place_of(keys[-1], probe._cdata, _LARGEST_TENSOR)))
    if type(probe) is not Tensor:
        raise ValueError
    ((handle_at, keys_at),) = places
    return TensorLayout(handle_at, keys_at, *keys)


TENSOR_LAYOUT = _attempt(_find_tensor_layout)  # on import, when no transform wraps new tensors
