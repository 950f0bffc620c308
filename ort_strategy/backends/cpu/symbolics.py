"""The tables of symbolics that call the native kernels."""

from ort_strategy.ops.registry import Symbolics

native = Symbolics()
"""For every instruction set."""

tuned = Symbolics()
"""For those with vectors of their own. On the CPUs that take the portable library, torch has kernels tuned for each."""
