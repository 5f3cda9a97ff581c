"""Taking over each `prange` where Numba lowers it. Without these names, `fallback.py` serves."""

import copy
import dis
import warnings
from collections.abc import Callable
from functools import cache
from types import CodeType
from typing import Any

import numba

from . import lowering
from .names import ParallelOptions, codegen

try:
    from numba.core import analysis, compiler_machinery, typed_passes
    from numba.core.lowering import Lower
    from numba.parfors import parfor, parfor_lowering

    _ = (
        (analysis.compute_use_defs, codegen.JITCodeLibrary, parfor.get_parfor_params),
        (parfor.Parfor, parfor_lowering.ParforLower.lower_inst, Lower.loadvar, Lower.storevar),
        (typed_passes.ParforPass, typed_passes.NativeParforLowering.lowering_class),
    )
    _used = {"blkmap", "varmap", "builder", "function", "entry_block", "call_helper"}
    HAS_LOOP_HOOK = _used <= {
        *Lower.__init__.__code__.co_names,
        *Lower.setup_function.__code__.co_names,
    }
except (ImportError, AttributeError):
    HAS_LOOP_HOOK = False


class Loop:
    """A `prange` that Numba has found, at the moment when the code around it is lowered."""

    def __init__(self, lowerer: Any, found: Any) -> None:
        self._lowerer, self._blocks, (self._range,) = lowerer, found.loop_body, found.loop_nests
        self.builder, self.context = lowerer.builder, lowerer.context
        self._captured = sorted(found.params - {self._range.index_variable.name})
        assigned = set().union(*analysis.compute_use_defs(self._blocks).defmap.values())
        if (self._range.start, self._range.step) != (0, 1) or assigned & {*self._captured}:
            raise TypeError("this prange must take only a count, and set no variable from outside")
        for statement in found.init_block.body:
            lowerer.lower_inst(statement)

    def count(self) -> Any:
        stop, lowerer = self._range.stop, self._lowerer
        value, kind = lowerer.loadvar(stop.name), lowerer.typeof(stop.name)
        return self.context.cast(self.builder, value, kind, numba.int64)

    def captured_values(self) -> list[Any]:
        return list(map(self._lowerer.loadvar, self._captured))

    def lower_body(self, builder: Any, captured_values: list[Any], index: Any) -> None:
        """Into another function, which has Numba's calling convention and no result."""
        body, convention = copy.copy(self._lowerer), self.context.call_conv
        body.builder, body.function, body.entry_block = builder, builder.function, builder.block
        body.varmap, body.call_helper = {}, convention.init_call_helper(builder)
        body.blkmap = {label: builder.append_basic_block() for label in sorted(self._blocks)}
        names = [*self._captured, self._range.index_variable.name]
        for name, value in zip(names, [*captured_values, index], strict=True):
            body.storevar(value, name)
        builder.branch(body.blkmap[min(self._blocks)])
        for label, block in sorted(self._blocks.items()):
            builder.position_at_end(body.blkmap[label])
            body.lower_block(block)
            if not builder.block.is_terminated:
                convention.return_native_none(builder)


def _expect_loops(code: CodeType, found: int) -> None:
    """Numba makes a plain `range` of a `prange` that it overlooks, and does not say so."""
    if found != sum(step.argval == "prange" for step in dis.get_instructions(code)):
        message = f"a prange of {code.co_name} runs on one thread; take any `if` out of its count"
        warnings.warn(message, RuntimeWarning, stacklevel=1)


@cache
def _loop_pipeline(lower_loop: Callable[[Loop], None], emit: Callable[[Any], bytes]) -> Any:
    class Library(codegen.JITCodeLibrary):
        def _optimize_functions(self, module: Any) -> None:
            module.data_layout = self._final_module.data_layout

        def _optimize_final_module(self) -> None:
            self.code = self._compiled_object = emit(self._final_module)

        def _get_compiled_object(self) -> bytes:
            return self.code  # the engine has taken the other, in place of compiling for the host

    class Lowerer(parfor_lowering.ParforLower):
        def lower_inst(self, statement: Any) -> None:
            if isinstance(statement, parfor.Parfor):
                return lower_loop(Loop(self, statement))
            return super().lower_inst(statement)

    @compiler_machinery.register_pass(mutates_CFG=True, analysis_only=False)
    class Lowering(typed_passes.NativeParforLowering):
        _name, lowering_class = "numbakern_lowering", Lowerer

        def run_pass(self, state: Any) -> Any:
            statements = [one for block in state.func_ir.blocks.values() for one in block.body]
            _expect_loops(state.func_id.code, sum(isinstance(s, parfor.Parfor) for s in statements))
            parfor.get_parfor_params(state.func_ir.blocks, False, {})
            state.reload_init.clear()  # which would start the threading layer on loading
            state.library = Library(state.targetctx.codegen(), state.func_id.func_qualname)
            state.library.enable_object_caching()
            return super().run_pass(state)

    class Pipeline(lowering.Pipeline):
        allocates: bool  # if not, no references to arrays are counted

        def define_pipelines(self) -> list[Any]:
            look_only_for_prange(self.state)
            self.state.flags.no_cfunc_wrapper = {*self.state.args} != {numba.int64}
            self.state.targetctx = self.state.targetctx.subtarget(enable_nrt=self.allocates)
            return super().define_pipelines()

        def replace(self, compiler_pass: Any) -> Any:
            return Lowering if hasattr(compiler_pass, "lowering_class") else compiler_pass

    return Pipeline


def look_only_for_prange(state: Any) -> None:
    """Numba cannot see what a loop does through a pointer, so it must never merge two."""
    others = "comprehension", "reduction", "inplace_binop", "setitem", "numpy", "stencil", "fusion"
    has_loops = "prange" in state.func_id.code.co_names
    state.flags.auto_parallel = ParallelOptions(has_loops and dict.fromkeys(others, False))


def redirect_loops(
    dispatcher: Any,
    lower_loop: Callable[[Loop], None],
    emit: Callable[[Any], bytes],
    allocates: bool,
) -> None:
    """Have `lower_loop` lower each `prange` of a function, and `emit` its module's object code."""
    base = _loop_pipeline(lower_loop, emit)
    dispatcher._compiler.pipeline_class = type("Pipeline", (base,), {"allocates": allocates})
    dispatcher.targetoptions.update(no_rewrites=True, error_model="numpy")
