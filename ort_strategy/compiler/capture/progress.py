"""Telling the user that a pause is an export."""

import threading
import time
from collections.abc import Callable
from weakref import WeakKeyDictionary

from torch._dynamo.callback import CallbackArgs, callback_handler

from ort_strategy.ledger import Ledger, active_ledger

MOMENT = 2.0
"""Seconds that an export may take without a word."""

Speaker = Callable[[str], None]


def announce_exports(ledger: Ledger, say: Speaker | None) -> None:
    """Have `say` told of each slow export that is charged to `ledger`, while it runs. `None` stops that."""
    if say is None:
        _ANNOUNCER.speakers.pop(ledger, None)
        return
    _ANNOUNCER.speakers[ledger] = say
    if _ANNOUNCER.start not in callback_handler.start_callbacks:
        callback_handler.register_start_callback(_ANNOUNCER.start)
        callback_handler.register_end_callback(_ANNOUNCER.end)


class _Announcer:
    """Dynamo compiles one frame at a time, so one timer is enough."""

    def __init__(self) -> None:
        self.speakers: WeakKeyDictionary[Ledger, Speaker] = WeakKeyDictionary()
        self._timer: threading.Timer | None = None
        self._announced_to: Speaker | None = None
        self._started = 0.0

    def start(self, _: CallbackArgs) -> None:
        if (say := self.speakers.get(active_ledger.get())) is not None:
            self._started = time.perf_counter()
            self._timer = threading.Timer(MOMENT, self._announce, [say])
            self._timer.start()

    def end(self, _: CallbackArgs) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer.join()
        say, self._timer, self._announced_to = self._announced_to, None, None
        if say is not None:
            say(f"Exported in {time.perf_counter() - self._started:.1f} s.")

    def _announce(self, say: Speaker) -> None:
        self._announced_to = say
        say("Exporting a graph to ONNX Runtime; later steps reuse it...")


_ANNOUNCER = _Announcer()
