"""Logs as people paste them: cleaning the text, and reading figures and command lines out of it."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from edgemeter.devices.cpus import parse_cpus
from edgemeter.records.errors import EdgemeterError, RunError, brief
from edgemeter.records.results.measurement import Measurement

NUMBER = r"[0-9]{1,15}(?:\.[0-9]*)?(?:e[+-]?[0-9]{1,2})?(?![0-9]|[.,][0-9])"

_ESCAPES = re.compile(r"(?:\x1b|\^\[)\[[0-9;?]*[A-Za-z]|\u200b")
_STAMP = r"(?:(?:[0-9]{4}-)?[0-9]{2}-[0-9]{2}[ T][0-9:.]{8,18}Z? +)"
# logcat's threadtime, time, brief and tag formats, and Android Studio's.
_LOGCAT = re.compile(
    rf"^(?:{_STAMP}[0-9]+ +[0-9]+ +([VDIWEF]) [^:\n]{{1,40}}:"
    rf"|{_STAMP}?(?:[0-9]+-[0-9]+/\S+ )?([VDIWEF])/[^:(\n]{{1,40}}(?:\( *[0-9]+\))?:"
    rf"|{_STAMP}[0-9]+-[0-9]+ +\S+ +\S+ +([VDIWEF]) ) ?",
    re.MULTILINE,
)
_COMPLAINT = re.compile(r"^[ \t]*(?:(?:ERROR|Error|Fatal|\[ ERROR \]):? +)+(.+)$", re.MULTILINE)
_SYSTEM = re.compile(
    r"^.*(?:Segmentation fault|Illegal instruction|Aborted|Killed|not found|No such file|Permission denied"
    r"|CANNOT LINK|error while loading|Exec format|not executable|[Ff]ailed).*$",
    re.MULTILINE,
)


_NEVER = "(?!)"


class LogParser(NamedTuple):
    """How one tool's output is recognised and read."""

    name: str  # the program's
    # From the log's name and one run's text. A run that tried several shapes or options gives several results.
    read: Callable[[str, str], Sequence[Measurement | RunError]] = lambda name, text: []
    command: str = _NEVER  # a pattern for the program's name on a command line
    # Patterns for the lines that one run prints, in their order. One that is out of turn starts another run.
    stages: Sequence[str] = ()
    evidence: str = _NEVER  # a pattern for other lines that only this tool prints
    result: str = ""  # a pattern for the line that states the latency
    is_list: bool = False  # whether a stage that repeats goes on with the same run
    has_rows: bool = False  # whether its evidence is its results, which then belong to no later command
    positional: str | None = None  # a pattern for a line that starts it, where its arguments have no dashes
    max_line: int = 20_000  # characters; the rest of a longer line is output data
    # From a file's name, text and bytes: its results, if it is a whole file that the tool wrote, such as JSON.
    read_export: Callable[[str, str, bytes], Sequence[Measurement | EdgemeterError] | None] | None = None
    # Whether a line that looks like another tool's is of this run, which has reached this stage.
    is_own_line: Callable[[int, str], bool] = lambda stage, line: False
    # Of a summary: adds one of its rows to the earlier result that it repeats, and says whether there is one.
    merge: Callable[[list[Measurement | EdgemeterError], Measurement], bool] | None = None


class Contradiction(RunError):
    """Figures that can't all be true. `line` counts from 0, in the run's text."""

    line = 0


def clean(text: str) -> str:
    text = re.sub(r"\r+\n?", "\n", _ESCAPES.sub("", text)).replace("\xa0", " ")
    return _LOGCAT.sub(lambda match: "ERROR: " if {"E", "F"} & set(match.groups()) else "", text)


def number(pattern: str, text: str, scale: float = 1.0) -> float | None:
    """The figure that `#` stands for in `pattern`, times `scale`."""
    match = re.search(pattern.replace("#", f"(?P<number>{NUMBER})"), text)
    return float(f"{float(match['number']) * scale:.12g}") if match else None


def whole(pattern: str, text: str) -> int | None:
    found = number(pattern, text)
    return None if found is None else int(found)


def word(pattern: str, text: str) -> str | None:
    match = re.search(pattern, text, re.MULTILINE)
    return match[1].strip().strip("'\"") if match else None


def command_pattern(program: str) -> str:
    """A line that runs `program` with at least one option."""
    return rf"(?:{program})[\w.-]*['\"]? +(?:\S+ +)?(?:\\\s*)?[-\u2013\u2014]"


def command_line(program: str, text: str) -> str:
    """The pasted command, joined where it was continued with a backslash. Empty if there is none."""
    lines = re.sub(r"\\[ \t]*\n", " ", text).split("\n")
    return next((line for line in reversed(lines) if re.search(command_pattern(program), line[:4000])), "")


def arguments_of(program: str, command: str) -> str:
    """What follows the program's name, without the options of `taskset`, `adb` or whatever else starts it."""
    match = re.search(command_pattern(program), command)
    return command[match.start() :] if match else ""


def option(command: str, *names: str) -> str | None:
    """The value of `-x 4` or `--name=4`. A shell variable is not a value."""
    found = word(rf"\s(?:{'|'.join(names)})(?:=| +)('[^']*'|\"[^\"]*\"|\S+)", command)
    return None if not found or "$" in found else found


def count(value: str | None) -> int | None:
    """A positive count. The tools take 0 or -1 to mean that they choose."""
    return int(value) or None if value and re.fullmatch("[0-9]{1,6}", value) else None


def affinity(command: str) -> tuple[int, ...] | None:
    """taskset's mask is hexadecimal with or without `0x`."""
    match = re.search(r"taskset +(?:-a +)?(-a?c *|--cpu-list +)?(?:0x)?([0-9a-fA-F,-]+)\s", command)
    return (parse_cpus(match[2] if match[1] else f"0x{match[2]}") or None) if match else None


def shape(text: str) -> tuple[int, ...] | None:
    """From `1,3,224,224`, with any spaces. None if a size is free."""
    sizes = text.replace(" ", "")
    return tuple(map(int, sizes.split(","))) if re.fullmatch(r"[0-9]{1,10}(,[0-9]{1,10})*", sizes) else None


def as_options(settings: Mapping[str, object]) -> str:
    """For a Setup's `options`. A setting that is None is at its default, and one that is True is a plain flag."""
    stated = sorted((name, value) for name, value in settings.items() if value is not None)
    return " ".join(name if value is True else f"{name}={value}" for name, value in stated)


def at_once(requests: int, remedy: str) -> list[str]:
    """The warning for requests that shared the device."""
    return [f"{requests} requests ran at once, so one alone would be faster; {remedy}"] if requests > 1 else []


def agree(a: float, b: float, rounding: float = 0.0) -> bool:
    """Whether two printings of one figure match. The tools print six digits, or round to a fixed place."""
    return abs(a - b) <= rounding + 1e-4 * max(a, b)


def contradiction(name: str, text: str, pattern: str, cause: str) -> Contradiction:
    """The error for the last line of `text` that has `pattern`."""
    error = Contradiction(name, cause, "The log is cut short, edited or mixed with another; capture it again")
    error.line = max((index for index, line in enumerate(text.split("\n")) if re.search(pattern, line)), default=0)
    return error


def failure(name: str, tool: str, text: str, verdict: str | None = None) -> RunError:
    """The error for a run with no result, in the tool's own words where it has any."""
    reasons = _COMPLAINT.findall(text)[:1] or [line for line in _SYSTEM.findall(text) if "cpuinfo" not in line][:1]
    reasons += [verdict] if verdict and not any(verdict in reason for reason in reasons) else []
    if not reasons:
        return RunError(name, f"{tool}'s output holds no timing", "Capture both of its streams, to the end, with 2>&1")
    return RunError(
        name, f"{tool} failed: {brief('; '.join(brief(each, 160) for each in reasons))}", "Fix that and run it again"
    )
