"""Optimise LLVM IR and turn it into machine code, with llvmlite."""

from __future__ import annotations

import functools
import weakref
from dataclasses import dataclass
from typing import Any

import llvmlite.binding as llvm
from llvmlite.binding.newpassmanagers import NewPassManager


@dataclass(frozen=True)
class Processor:
    triple: str
    name: str
    features: str

    @property
    def widest(self) -> int:
        """Lanes in a vector: one register's worth, or two where registers hold only two lanes."""
        return 8 if "+avx512f" in self.features.split(",") else 4

    def machine(self) -> Any:
        target = llvm.Target.from_triple(self.triple)
        return target.create_target_machine(self.name, self.features, opt=2, jit=True)


@functools.cache
def host() -> Processor:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())


def optimise(text: str, machine: Any) -> Any:
    # A context of its own lets everything be freed with the module.
    module = llvm.parse_assembly(text, llvm.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    # The code is vectorised already, and marks the loops worth unrolling. More would only cost compile time.
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = options.loop_interleaving = False
    builder = llvm.create_pass_builder(machine, options)
    passes = builder.getModulePassManager()
    passes.run(module, builder)
    # llvmlite's own `close` finds an empty `_dispose` first, and would leak the passes with all that they hold.
    NewPassManager._dispose(passes)
    passes.detach()
    return module


class Code:
    """Machine code, which lives as long as this object does."""

    def __init__(self, text: str, processor: Processor) -> None:
        machine = processor.machine()
        self._engine = llvm.create_mcjit_compiler(optimise(text, machine), machine)
        self._engine.finalize_object()
        # This keeps the engine out of any garbage cycle, where its context could be freed before it.
        weakref.finalize(self, self._engine.close).atexit = False

    def address(self, name: str) -> int:
        return self._engine.get_function_address(name)
