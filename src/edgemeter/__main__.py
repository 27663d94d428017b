"""The `edgemeter` program. It imports nothing before it can answer Ctrl-C."""

import os
import sys

_OBJECTS_BETWEEN_COLLECTIONS = 100_000  # more than the imports make, none of which are garbage


def main() -> None:
    try:
        import signal

        if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
            signal.signal(signal.SIGINT, _leave)
    except KeyboardInterrupt:
        _leave(2, None)
    import gc

    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    from edgemeter import cli

    try:
        cli.main()
    finally:  # only scratch folders are left to remove, which a signal should not prevent
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        gc.freeze()  # or Python would search all that is alive for cycles as it exits


def _leave(number: int, _: object) -> None:
    """Nothing has been started or written yet."""
    print("error: interrupted", file=sys.stderr, flush=True)
    os._exit(128 + number)


if __name__ == "__main__":
    main()
