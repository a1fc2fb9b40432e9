"""A Numba compiler that skips most of LLVM's optimisation passes.

`Lanes` writes code that is already vectorised, unrolled and inlined. The full pipeline makes it no
faster, and takes nearly as long as all the rest of compilation.
"""

import llvmlite.binding as llvm
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class VectorCodeLibrary(JITCodeLibrary):  # type: ignore[misc]
    def _optimize_functions(self, module: llvm.ModuleRef) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        """Move variables to registers, drop what no result needs, and simplify loops."""
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_aggressive_dce_pass()
        passes.add_simplify_cfg_pass()
        passes.add_instruction_combine_pass()
        passes.add_loop_rotate_pass()
        passes.add_simplify_cfg_pass()
        passes.run(self._final_module, self._codegen._pass_builder())


class VectorCodeCompiler(Compiler):  # type: ignore[misc]
    def __init__(self, *arguments: object) -> None:
        super().__init__(*arguments)
        self.state.library = VectorCodeLibrary(self.state.targetctx.codegen(), "kernel")
        self.state.library.enable_object_caching()
