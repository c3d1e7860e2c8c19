"""Holding Ctrl-C back until a step has finished, since a donated state is gone in between."""

import contextlib
import signal
import threading
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def deferred_interrupt() -> Iterator[list[int]]:
    """Yields a list that gains an entry for each Ctrl-C. The second one raises at once."""
    presses: list[int] = []

    def note(number: int, _: object) -> None:
        presses.append(number)
        if len(presses) > 1:
            raise KeyboardInterrupt

    # Several processes would not stop at the same step.
    in_charge = threading.current_thread() is threading.main_thread() and jax.process_count() == 1
    if not in_charge or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield presses
        return
    signal.signal(signal.SIGINT, note)
    try:
        yield presses
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
