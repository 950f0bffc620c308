"""Code that works through a tensor in chunks, as losses over a large vocabulary do."""

from collections.abc import Callable
from typing import Any

from ort_strategy.torch_compat.names import Patch, around, optional


@optional
def chunk_loops_of_any_length() -> Patch:
    """`range(0, length, chunk)` would fix the length. Its items depend only on how many there are."""
    from torch._dynamo.variables import BuiltinVariable, ConstantVariable, SymNodeVariable

    def call(original: Callable[..., Any], builtin: BuiltinVariable, tx: Any, args: Any, kwargs: Any) -> Any:
        if builtin.fn is range and len(args) == 3 and isinstance(args[1].realize(), SymNodeVariable):
            start, step = (x.as_python_constant() if x.is_python_constant() else None for x in args[::2])
            if type(start) is int and type(step) is int and step > 1 and args[1].python_type() is int:
                count = int((args[1].realize().sym_num - start + step - 1) // step)
                args = [args[0], ConstantVariable.create(start + count * step), args[2]]
        return original(builtin, tx, args, kwargs)

    return around(BuiltinVariable, "call_function", call)


@optional
def results_written_to_slices() -> Patch:
    """Dynamo refuses an `out=` that has gaps, such as part of a buffer. If it need not be resized, it gets a copy."""
    from torch._dynamo.variables import TensorVariable, TorchInGraphFunctionVariable
    from torch._prims_common import is_contiguous_or_false

    def traced(variable: Any) -> Any:
        return variable.as_proxy().node.meta["example_value"] if isinstance(variable, TensorVariable) else None

    def call(
        original: Callable[..., Any], function: TorchInGraphFunctionVariable, tx: Any, args: Any, kwargs: Any
    ) -> Any:
        target = traced(kwargs["out"].realize()) if "out" in kwargs else None
        if target is not None and not is_contiguous_or_false(target):
            result = original(function, tx, args, {name: x for name, x in kwargs.items() if name != "out"})
            value = traced(result)
            is_alike = value is not None and (value.shape, value.dtype, value.device) == (
                target.shape,
                target.dtype,
                target.device,
            )
            if is_alike and not (value.requires_grad or target.requires_grad):
                kwargs["out"].call_method(tx, "copy_", [result], {})
                return kwargs["out"]
        return original(function, tx, args, kwargs)

    return around(TorchInGraphFunctionVariable, "call_function", call)
