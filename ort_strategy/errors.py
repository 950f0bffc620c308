"""What the package raises and warns."""


class UnsupportedError(RuntimeError):
    """Something cannot run on ONNX Runtime, and running it in torch is forbidden or would be wrong."""

    __module__ = "ort_strategy"


class NeedsPython(UnsupportedError):
    """No one graph can behave as this code does, though graphs of its parts can."""


class ORTWarning(UserWarning):
    """Results are right, but some speed is lost or a setting has no effect."""
