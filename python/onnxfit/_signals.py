"""Saving a run before a signal ends the process."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

FATAL = (signal.SIGTERM, signal.SIGHUP, signal.SIGXCPU, signal.SIGUSR1)
# A hang-up comes from both the terminal and the shell, and SIGXCPU comes every second. Neither means impatience.
REPEATING = (signal.SIGHUP, signal.SIGXCPU)


@contextmanager
def saving_on_signals() -> Iterator[None]:
    """Puts off the signals that would kill the process until the run is saved. It then dies of them as it would have.

    Those that the program handles or ignores are left alone. Python gives signals to its main thread only.
    """
    is_main = threading.current_thread() is threading.main_thread()
    caught = [number for number in FATAL if is_main and signal.getsignal(number) == signal.SIG_DFL]
    received: list[int] = []

    def stop(number: int, _frame: object) -> None:
        if received:
            return
        received.append(number)
        for other in set(caught) - set(REPEATING):
            signal.signal(other, signal.SIG_DFL)
        raise SystemExit(128 + number)

    try:
        for number in caught:
            signal.signal(number, stop)
        yield
    finally:
        for number in caught:
            if signal.getsignal(number) is stop:
                signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])
