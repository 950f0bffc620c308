"""Splitting a graph where DDP's buckets of gradients end."""

from collections.abc import Callable
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from ort_strategy.torch_compat.private import ConvertFrameReturn, DDPOptimizer, convert_frame, get_optimize_ddp_mode


def splits_at_ddp_buckets() -> bool:
    """That lets communication overlap backward. On a CPU, backward hands on its gradients in stages instead."""
    ddp = DistributedDataParallel._get_active_ddp_module()
    return ddp is not None and ddp.device_type != "cpu" and get_optimize_ddp_mode() == "ddp_optimizer"


def with_ddp_buckets(dynamo: convert_frame.ConvertFrameAssert) -> Callable[..., ConvertFrameReturn]:
    if not splits_at_ddp_buckets():
        return dynamo
    ddp: Any = DistributedDataParallel._get_active_ddp_module()
    return dynamo._clone_with_backend(DDPOptimizer(ddp.bucket_bytes_cap, dynamo._torchdynamo_orig_backend).compile_fn)
