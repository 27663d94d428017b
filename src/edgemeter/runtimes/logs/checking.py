"""Whether the figures that a tool printed can all be true, and whether they are steady."""

import re
from itertools import pairwise

import msgspec

from edgemeter.records.errors import EdgemeterError, RunError
from edgemeter.records.results.measurement import Measurement
from edgemeter.runtimes.logs.text import LogParser, contradiction

_UNSTABLE = 0.1  # deviation over mean
_ROUNDING_MS = 0.001


def read_run(parser: LogParser, name: str, text: str) -> list[Measurement | EdgemeterError]:
    """The results of one start of a tool. One whose figures contradict each other gives an error in its place."""

    def checked(found: Measurement | RunError) -> Measurement | EdgemeterError:
        if isinstance(found, RunError) or not (cause := inconsistency(found)):
            return found
        # The line is told by the latency's first digits, whatever its unit.
        digits = f"{found.latency_ms or 0:e}".replace(".", "")[:3].rstrip("0")
        own = rf"(?=.*(?:{parser.result})).*(?<![0-9])[0.]*{'[.]?'.join(digits)}"
        return contradiction(name, text, own if re.search(own, text) else parser.result, cause)

    try:
        return list(map(checked, parser.read(name, text)))
    except EdgemeterError as error:
        return [error]


def inconsistency(found: Measurement) -> str | None:
    """How the figures contradict each other, beyond what rounding explains."""
    ranked = sorted((found.percentiles_ms or {}).items(), key=lambda item: float(item[0][1:]))
    least, most = ("the minimum", found.min_ms), ("the maximum", found.max_ms)
    for series in ((least, ("the mean", found.mean_ms), most), (least, *ranked, most)):
        for (first, low), (second, high) in pairwise((label, ms) for label, ms in series if ms is not None):
            if low > high * 1.001 + _ROUNDING_MS:
                return f"{first} ({low:g} ms) is above {second} ({high:g} ms)"
    span = None if found.min_ms is None or found.max_ms is None else found.max_ms - found.min_ms
    if span is not None and (found.std_ms or 0) > span + 0.01 * (found.max_ms or 0):
        return f"the deviation ({found.std_ms:g} ms) is more than the runs' whole range ({span:g} ms)"
    return None


def with_noise(found: Measurement) -> Measurement:
    """Adds whether the runs were too unsteady to trust."""
    if len(found.samples_ms) > 1:
        mean = sum(found.samples_ms) / len(found.samples_ms)
        share = (sum((ms - mean) ** 2 for ms in found.samples_ms) / len(found.samples_ms)) ** 0.5 / mean
    elif found.std_ms is not None and found.mean_ms and (found.runs or 2) > 1:
        share = found.std_ms / found.mean_ms
    else:
        return found
    warning = f"the runs vary by {share:.0%} of their mean; pin the cores and the clock, and stop other work"
    noisy = share >= _UNSTABLE
    return msgspec.structs.replace(found, noisy=noisy, warnings=found.warnings + ((warning,) if noisy else ()))
