"""Stopping a command: Ctrl-C, SIGTERM and a closed terminal all raise KeyboardInterrupt, so all clean up alike."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP")
_REPEAT_S = 1.0  # `timeout` sends its signal twice, and the second must not cut the clean-up short


class Stop:
    """The signal that stopped the command, if one did."""

    def __init__(self) -> None:
        self.number: int | None = None
        self._ignored_until = 0.0

    def __call__(self, number: int, _: object) -> None:
        if time.monotonic() >= self._ignored_until:
            self.number, self._ignored_until = number, time.monotonic() + _REPEAT_S
            raise KeyboardInterrupt

    @property
    def status(self) -> int:
        """As a shell reports a signal."""
        return 128 + (self.number or signal.SIGINT)


@contextmanager
def stoppable() -> Iterator[Stop]:
    """A signal that is ignored, as under `nohup`, stays so."""
    stop, before = Stop(), {}
    with suppress(ValueError):  # outside the main thread, which alone gets signals
        for number in (getattr(signal, name) for name in _NAMES if hasattr(signal, name)):
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                before[number] = signal.signal(number, stop)
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
