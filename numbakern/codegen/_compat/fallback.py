"""Leaving a function's loops to Numba's own threads."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numba

from .hook import look_only_for_prange
from .lowering import target_context
from .names import compiler


@cache
def _sealing_pipeline(seal: Callable[[Any], Any]) -> Any:
    from numba.core import compiler_machinery, ir, ir_utils

    @compiler_machinery.register_pass(mutates_CFG=True, analysis_only=False)
    class Sealing(compiler_machinery.FunctionPass):
        _name = "numbakern_sealing"

        def __init__(self) -> None:
            super().__init__()

        def run_pass(self, state: Any) -> bool:
            for block in state.func_ir.blocks.values():
                for loop in [found for found in block.body if hasattr(found, "loop_body")]:
                    for name in sorted(loop.params):
                        if isinstance(state.typemap[name], numba.types.BaseTuple):
                            self.reroute(state.typemap, block, loop, name)
            return True

        def reroute(self, kinds: Any, block: Any, loop: Any, name: str) -> None:
            names = name, f"{name}.sealed{loop.id}", f"{name}.opened{loop.id}"
            outer, sealed, inner = (ir.Var(block.scope, one, loop.loc) for one in names)
            kinds[sealed.name], kinds[inner.name] = seal(kinds[name]), kinds[name]
            ir_utils.replace_vars(loop.loop_body, {name: inner})
            block.body.insert(block.body.index(loop), ir.Assign(outer, sealed, loop.loc))
            content = ir.Expr.getattr(sealed, "content", loop.loc)
            loop.loop_body[min(loop.loop_body)].prepend(ir.Assign(content, inner, loop.loc))
            loop.params = loop.params - {name} | {sealed.name}

    class Pipeline(compiler.CompilerBase):
        def define_pipelines(self) -> list[Any]:
            look_only_for_prange(self.state)
            passes = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
            for last in [p for p, _ in passes.passes if p.name() == "parfor_prelowering_pass"]:
                passes.add_pass_after(Sealing, last)
            passes.finalize()
            return [passes]

    return Pipeline


def leave_loops_to_numba(dispatcher: Any, seal: Callable[[Any], Any]) -> None:
    """A tuple that a `prange` reads from outside crosses as the `content` of a `seal`."""
    dispatcher._compiler.pipeline_class = _sealing_pipeline(seal)
    dispatcher.targetoptions.update(error_model="numpy")


def numbas_target() -> Any:
    """The CPU and the number of threads that Numba's own back end compiles for."""
    return target_context().codegen().magic_tuple(), numba.config.NUMBA_NUM_THREADS
