"""Holding Ctrl-C and SIGTERM back until a step has finished and the run can be saved."""

import contextlib
import logging
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any

import jax

_DEFAULTS: dict[int, Any] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
}


class Interrupts:
    def __init__(self) -> None:
        self.received: list[int] = []
        self.process = os.getpid()

    @property
    def is_impatient(self) -> bool:
        """A second Ctrl-C strikes at once, perhaps in the middle of a step."""
        return self.received.count(signal.SIGINT) > 1

    @property
    def is_terminated(self) -> bool:
        return signal.SIGTERM in self.received

    def check(self) -> None:
        if self.received:
            raise KeyboardInterrupt

    def note(self, number: int, _: object) -> None:
        if os.getpid() != self.process:  # A loader's forked worker has inherited this handler.
            _deliver(number)
        self.received.append(number)
        if number == signal.SIGINT and self.is_impatient:
            raise KeyboardInterrupt


@contextlib.contextmanager
def deferred(*, termination: bool) -> Iterator[Interrupts]:
    """Defers Ctrl-C, and SIGTERM too if asked. On leaving, a SIGTERM ends the process after all.

    A signal for which the user has installed a handler is left to that.
    """
    interrupts = Interrupts()
    # Several processes would not stop at the same step.
    in_charge = threading.current_thread() is threading.main_thread() and jax.process_count() == 1
    wanted = [signal.SIGINT, signal.SIGTERM] if termination else [signal.SIGINT]
    taken = [x for x in wanted if in_charge and signal.getsignal(x) is _DEFAULTS[x]]
    for number in taken:
        signal.signal(number, interrupts.note)
    try:
        yield interrupts
    except Exception:
        if interrupts.is_terminated:  # Nobody will see the exception itself.
            logging.getLogger("jaxaccum").exception("The run failed while it was being ended.")
        raise
    finally:
        for number in taken:
            signal.signal(number, _DEFAULTS[number])
        if interrupts.is_terminated:
            _deliver(signal.SIGTERM)


def _deliver(number: int) -> None:
    signal.signal(number, _DEFAULTS[number])
    signal.raise_signal(number)
