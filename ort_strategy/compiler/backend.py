"""The released name of the entry point for `torch.compile`, which an editable install keeps."""

from ort_strategy.dynamo.backend import ort

__all__ = ["ort"]
