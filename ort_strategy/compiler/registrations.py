"""Taking the user's registrations along to another process."""

from typing import Any

from ort_strategy.ops import bridges, registrations


class Registrations:
    """An attribute for whatever may be sent to a spawned worker, which does not run the script's main block.

    Its pickle holds the symbolics, gradients and bridges of the moment, and loading it registers them.
    """

    def __getstate__(self) -> tuple[Any, Any]:
        return registrations.registrations(), bridges.registrations()

    def __setstate__(self, state: tuple[Any, Any]) -> None:
        registrations.restore(state[0])
        bridges.restore(state[1])
