"""The modes of a thread that change what an operator computes."""

from collections.abc import Hashable

import torch


def computing_mode() -> Hashable:
    devices = torch._C._autocast_supported_devices()
    autocast = tuple(torch.is_autocast_enabled(each) and torch.get_autocast_dtype(each) for each in devices)
    attention = torch.backends.cuda
    kernels = attention.flash_sdp_enabled, attention.mem_efficient_sdp_enabled, attention.math_sdp_enabled
    choice = tuple(is_enabled() for is_enabled in (*kernels, attention.cudnn_sdp_enabled))
    determinism, transforms = torch.are_deterministic_algorithms_enabled(), torch._C._functorch.maybe_current_level()
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast, choice, determinism, transforms
