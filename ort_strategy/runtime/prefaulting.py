"""While a forward is compiled on one core, another takes the page faults for the activations that it will save."""

import contextlib
import threading

from ort_strategy.runtime.arena import is_address_space_capped, plain_session, share_arena, shrink_arena

# In pieces, the arena grows as it would in forward, each region larger than the last. One large request leaves it
# with two regions of the same size, and later steps would touch both.
_PIECE_BYTES = 16 * 2**20
_LEAST_PIECES = 2
_PIECE = f"""<ir_version: 8, opset_import: ["": 18]>
piece () => (float[n] zeros) <int64[1] count = {{{_PIECE_BYTES // 4}}}> {{ zeros = ConstantOfShape(count) }}"""

_first_forward = threading.Lock()  # Never released.
_stop = threading.Event()
_threads: list[threading.Thread] = []


def start_prefaulting(size: int) -> bool:
    """Whether it has started, which is only for a process's first forward. Later, the arena has free pages already."""
    if not _first_forward.acquire(blocking=False) or (pieces := size // _PIECE_BYTES) < _LEAST_PIECES:
        return False
    if is_address_space_capped():  # It could leave the compiler too little.
        return False
    import onnx

    def fill() -> None:
        held: list[object] = []
        with contextlib.suppress(Exception):  # If the memory is not to be had, forward will say so.
            while len(held) < pieces and not _stop.is_set():
                held.append(session.run_with_ort_values(None, {}))

    share_arena()
    shrink_arena()  # Of what validation has left.
    session = plain_session(onnx.parser.parse_model(_PIECE).SerializeToString())
    with contextlib.suppress(RuntimeError):  # No more threads are allowed.
        (thread := threading.Thread(target=fill, name="ort-strategy prefaulting")).start()
        _threads.append(thread)
    return bool(_threads)


def stop_prefaulting() -> None:
    """Until then, its pages may not be free."""
    for thread in _threads:
        if thread.is_alive():
            _stop.set()
            thread.join()
