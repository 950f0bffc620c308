"""The released name of the entry point for `torch.compile`, which an editable install keeps."""

from typing import Any


def __getattr__(name: str) -> Any:
    if name != "ort":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ort_strategy.integrations.torch_compile import load_backend

    return load_backend()
