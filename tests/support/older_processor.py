"""A pytest plugin that makes generated code target the processor that numba is told to, such as one without AVX2.

NUMBA_CPU_NAME=sandybridge NUMBA_CPU_FEATURES= PYTHONPATH=tests pytest -p support.older_processor
"""

import os

from quivers.backends.native import llvm

PROCESSOR = llvm.Processor(llvm.host().triple, os.environ["NUMBA_CPU_NAME"], "")
llvm.host = lambda: PROCESSOR
