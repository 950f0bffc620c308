"""Making a fake tensor with symbolic sizes is slow, and torch makes several for each result that it traces."""

from collections.abc import Callable, Hashable
from typing import Any
from unittest.mock import patch

import torch

from ort_strategy.torch_compat.names import Patch, around, optional


@optional
def cache_entries_tried_once() -> Patch:
    """torch makes a tensor from each new entry of its cache, to see that it gets the dispatch keys of the result.

    Sizes have no part in those, unless they depend on data.
    """
    from torch._subclasses import FakeTensor, FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

    passed: set[Hashable] = set()

    def describe(original: Callable[..., Any], mode: Any, *args: Any) -> Any:
        *_, result = args
        if type(result) is not FakeTensor or has_free_unbacked_symbols(result):
            return original(mode, *args)
        kind = torch._C._dispatch_keys(result).raw_repr(), result.device, torch.is_inference_mode_enabled()
        if kind not in passed:
            description = original(mode, *args)
            if description.metadata is not None:
                passed.add(kind)
            return description
        mode._output_from_cache_entry = lambda *_: result
        try:
            return original(mode, *args)
        finally:
            del mode._output_from_cache_entry

    return around(FakeTensorMode, "_get_output_info_for_cache_entry", describe)


@optional
def detached_directly() -> Patch:
    """Autograd detaches each result that it saves. From the cache, that would work out the same layout once more."""
    from torch._subclasses import FakeTensor, FakeTensorMode
    from torch._subclasses.fake_impls import fast_detach

    def dispatch(original: Callable[..., Any], mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        x = args[0] if op is torch.ops.aten.detach.default else None
        if (
            type(x) is FakeTensor
            and x.fake_mode is mode
            and x._has_symbolic_sizes_strides
            and x.layout is torch.strided
        ):
            return fast_detach(mode, x)
        return original(mode, op, types, args, kwargs)

    return around(FakeTensorMode, "_cached_dispatch_impl", dispatch)


@optional
def no_second_description() -> Patch:
    """Beside its example, each node gets a `tensor_meta`, which nothing here reads. That tries each memory format."""
    return patch("torch.fx.experimental.proxy_tensor._extract_tensor_metadata", lambda _: None)
