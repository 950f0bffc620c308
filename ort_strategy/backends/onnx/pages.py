"""Gives the pages of one outsized result, such as logits, back to the system when it dies.

Gradients settle in the hole that it leaves. If they outlive the next forward, as they do under Lightning, its successor
goes elsewhere in the arena, and both places would stay resident.
"""

import ctypes
import mmap
import sys
import weakref
from collections.abc import Sequence

import torch

_LEAST_BYTES = 64 * 2**20
_LEAST_RATIO = 4  # To the next largest. Tensors of like sizes fill each other's holes.


def outsized(tensors: Sequence[torch.Tensor]) -> int | None:
    """The position of the tensor that dwarfs the others, if one does."""
    sizes = [tensor.nbytes for tensor in tensors]
    *_, second, largest = sorted([0, 0, *sizes])
    if sys.platform != "linux" or largest < max(_LEAST_BYTES, _LEAST_RATIO * second):
        return None
    position = sizes.index(largest)
    return position if tensors[position].is_cpu else None


def with_pages_returned(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, through a storage of its own. `tensor` must have no other user."""
    alias = torch.from_dlpack(tensor)
    # The finaliser holds `tensor`, so the arena cannot reuse the memory before it has run.
    weakref.finalize(alias.untyped_storage(), _return_pages, tensor).atexit = False
    return alias


def _return_pages(tensor: torch.Tensor) -> None:
    start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    end = (tensor.data_ptr() + tensor.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
    # With huge pages, writing there again takes a few hundred faults, and not tens of thousands.
    for advice in (mmap.MADV_DONTNEED, mmap.MADV_HUGEPAGE):
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), advice)
