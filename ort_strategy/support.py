"""The releases of torch that the tests have passed on. The command line reads this without importing torch."""

_OLDEST, _NEWEST = "2.11", "2.16"

TESTED_TORCH = f"{_OLDEST} to {_NEWEST}"
TORCH_CURE = f'Upgrade ort-strategy, which supports torch {TESTED_TORCH}, or run: pip install "torch=={_NEWEST}.*"'


def is_tested_torch(version: str) -> bool:
    return _minor(_OLDEST) <= _minor(version) <= _minor(_NEWEST)


def _minor(version: str) -> list[int]:
    return [int(number) for number in version.split(".")[:2]]
