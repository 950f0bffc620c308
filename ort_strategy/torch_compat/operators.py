"""Operators that are defined in Python."""

from typing import Any

from torch._library.custom_ops import CustomOpDef


def autocast_dtypes(op: CustomOpDef) -> Any:
    """What `register_autocast` has set."""
    if hasattr(op, "_autocast_dtype"):  # 2.13 and later.
        return op._autocast_dtype
    return [vars(op)[f"_autocast_{device}_dtype"] for device in ("cpu", "cuda")]
