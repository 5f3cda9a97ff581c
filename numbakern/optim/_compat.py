"""Every name of other libraries that the optimizers use and that they do not promise to keep.

Without one, the feature that needs it raises AttributeError or ImportError before it changes
anything, unless a note here says otherwise.
"""

import sys
import weakref
from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.autograd import profiler

try:  # unlike the public one, it imports the compiler only when called
    from torch._compile import _disable_dynamo as outside_the_compiler
except ImportError:
    outside_the_compiler = torch.compiler.disable

__all__ = ["outside_the_compiler"]

_OPTIMIZER = torch.optim.Optimizer.__module__
HANDLES_SCALER = "_step_supports_amp_scaling"  # GradScaler then leaves unscaling to `step`


class _AskedEachTime:
    """A property that an instance may still overwrite, as torch's constructors do."""

    def __get__(self, optimizer: Any, kind: type) -> bool:
        return optimizer is not None and optimizer._unscales_in_step()


class MeetsScaler:
    """Answers GradScaler with the subclass's `_unscales_in_step()`."""

    _step_supports_amp_scaling: Any = _AskedEachTime()


class QuickToStep:
    """torch wraps `step` in its hooks and a profiler's range, which take longer than a small
    tensor's update. This goes round that wrapper when it has nothing to do, or else through it.
    """

    @staticmethod
    def profile_hook_step(step: Any) -> Any:
        hooked, module = torch.optim.Optimizer.profile_hook_step(step), sys.modules[_OPTIMIZER]

        @wraps(step)
        def quick(self: Any, *arguments: Any, **keywords: Any) -> Any:
            try:
                is_watched = (
                    self._optimizer_step_pre_hooks
                    or self._optimizer_step_post_hooks
                    or module._global_optimizer_pre_hooks
                    or module._global_optimizer_post_hooks
                    or profiler._is_profiler_enabled
                )
            except AttributeError:
                is_watched = True
            return (hooked if is_watched else step)(self, *arguments, **keywords)

        return quick


def sparse_parts(grad: Tensor) -> tuple[Tensor, Tensor]:
    """Its indices and values. The public methods refuse a tensor with repeated indices."""
    return grad._indices(), grad._values()


def is_fsdp1_parameter(param: Tensor) -> bool:
    """A flat one, or a view of one. If it goes unnoticed, FSDP1 refuses state of mixed dtypes."""
    return any(getattr(param, name, False) for name in ("_is_flat_param", "_fsdp_flattened"))


def fsdp1_parameters(unit: Any) -> list[Tensor]:
    """One wrapper's flat parameter, and with `use_orig_params` the views of it."""
    return [param for flat in unit.params for param in (flat, *(flat._params or ()))]


def fsdp1_groups(unit: Any) -> tuple[Any, Any]:
    """The process groups that hold its other parts, and copies of this part. Either may be None."""
    if unit.sharding_strategy.name == "NO_SHARD":
        return None, unit.process_group
    return (
        unit.process_group,
        unit._inter_node_pg if "HYBRID" in unit.sharding_strategy.name else None,
    )


def fsdp2_modules() -> Iterator[tuple[Any, list[Tensor]]]:
    """Each module that `fully_shard` was called on, and the shards that it gathers."""
    if (kind := getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)) is None:
        return
    from torch.distributed._composable_state import _module_state_mapping

    for module in [module for module in _module_state_mapping if isinstance(module, kind)]:
        state = module._get_fsdp_state()
        has_many = hasattr(state, "_fsdp_param_groups")  # older releases have one, or None
        groups = state._fsdp_param_groups if has_many else filter(None, [state._fsdp_param_group])
        yield module, [param.sharded_param for group in groups for param in group.fsdp_params]


def is_wrapper(optimizer: Any) -> bool:
    """accelerate's, Lightning's or Fabric's, which hold the real one as `optimizer`."""
    names = {"AcceleratedOptimizer", "LightningOptimizer", "_FabricOptimizer"}
    return any(kind.__name__ in names for kind in type(optimizer).__mro__)


def is_zero_tensor(grad: Tensor) -> bool:
    """Autograd's zeros have no memory. If they go unnoticed, the storage check refuses them."""
    return hasattr(grad, "_is_zerotensor") and grad._is_zerotensor()


def local_shard(dtensor: Any) -> Tensor:
    """The shard itself, where `to_local` may give a view with a version of its own."""
    return dtensor._local_tensor


def shard_offsets(shape: torch.Size, mesh: Any, placements: Any) -> tuple[int, ...]:
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    return compute_local_shape_and_global_offset(shape, mesh, placements)[1]


def step_without_hooks(kind: Any) -> Callable[..., Any]:
    return kind.step.__wrapped__ if getattr(kind.step, "hooked", False) else kind.step


def is_schedulers_wrapper(step: Any) -> bool:
    """If it goes unnoticed, `fuse` refuses the optimizer as one whose step was replaced."""
    return hasattr(step, "_wrapped_by_lr_sched")


def _follow_class(optimizer: Any) -> None:
    """Replace a scheduler's wrapper of `step`, which is tied to the old class's."""
    reference = weakref.ref(optimizer)

    @wraps(type(optimizer).step)
    def step(*args: Any, **kwargs: Any) -> Any:
        optimizer = reference()
        assert optimizer is not None
        optimizer._opt_called = True
        return type(optimizer).step(optimizer, *args, **kwargs)

    step._wrapped_by_lr_sched = True  # type: ignore[attr-defined]
    optimizer.step = step


def change_class(optimizer: Any, kind: type, wrapper: Any) -> None:
    """Make `optimizer` a `kind`, for its hooks, its schedulers and accelerate's `wrapper` too."""
    add_hooks = optimizer._patch_step_function
    optimizer.__class__ = kind
    add_hooks()
    # torch's fused=True has promised GradScaler to unscale by itself, whatever the dtype.
    vars(optimizer).pop(HANDLES_SCALER, None)
    if "step" in vars(optimizer):
        _follow_class(optimizer)
    if hasattr(wrapper, "_optimizer_patched_step_method"):  # under a scaler
        from accelerate.optimizer import patch_optimizer_step

        wrapper._optimizer_original_step_method = optimizer.step
        wrapper._optimizer_patched_step_method = patch_optimizer_step(wrapper, optimizer.step)


def backward_number() -> int:
    """Of the pass that is running. A nested pass has one of its own."""
    return torch._C._current_graph_task_id()


def version(tensor: Tensor) -> int:
    """It grows with each write."""
    return tensor._version


def after_backward(callback: Callable[[bool], None]) -> None:
    """Call back at the end of this pass, saying whether it is the outermost one."""
    current_node = torch._C._current_autograd_node
    engine = torch.autograd.Variable._execution_engine
    engine.queue_callback(lambda: callback(current_node() is None))


def after_outermost_backward(callback: Callable[[bool], None]) -> None:
    """Call back after the callbacks of others, saying whether this pass was a nested one.

    Such a pass cannot queue on the pass around it, so the next node of that one does.
    """
    hooks: list[Any] = []
    first = backward_number()

    def queue_again(_: Any) -> None:
        while hooks:
            hooks.pop().remove()
        after_backward(on_end)

    def on_end(is_outermost: bool) -> None:
        if is_outermost:
            after_backward(lambda _: callback(backward_number() != first))
        else:
            following = dict(torch._C._current_autograd_node().next_functions)
            hooks.extend(node.register_prehook(queue_again) for node in following if node)

    after_backward(on_end)
