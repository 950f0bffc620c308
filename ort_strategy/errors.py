"""What the package raises and warns."""


class UnsupportedError(RuntimeError):
    """Something cannot run on ONNX Runtime, and running it in torch is forbidden or would be wrong."""

    __module__ = "ort_strategy"


class UnsupportedDevice(UnsupportedError):
    """No graph can run on this device. It says what would cure that."""


class ORTWarning(UserWarning):
    """Results are right, but some speed is lost or a setting has no effect."""


class Uncacheable(Exception):
    """A graph depends on something that a key cannot cover."""
