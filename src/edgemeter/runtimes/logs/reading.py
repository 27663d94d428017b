"""Recognising a log by its content, and splitting it into its runs."""

import re
from collections.abc import Iterator
from itertools import pairwise

import msgspec

from edgemeter.records.documents import decode_json
from edgemeter.records.errors import EdgemeterError, RunError, brief
from edgemeter.records.files import decode_text, without_comments
from edgemeter.records.results.measurement import Layer, Measurement
from edgemeter.records.setup import Setup
from edgemeter.runtimes.logs import (
    armnn,
    benchmark_app,
    benchmark_model,
    benchncnn,
    executor_runner,
    llama_bench,
    op_profile,
    option_summary,
    perf_test,
    trtexec,
    vlab,
)
from edgemeter.runtimes.logs.text import Contradiction, LogParser, clean, command_pattern, contradiction

_TOOLS = (option_summary, benchmark_model, armnn, perf_test, benchmark_app, benchncnn, trtexec, executor_runner)
_DIALECTS: list[LogParser] = [tool.PARSER for tool in (*_TOOLS, llama_bench)]
_SEARCHED = 20_000  # characters of a line, for the signs of a tool
_UNSTABLE = 0.1  # deviation over mean
_ROUNDING_MS = 0.001
_KNOWN = (
    "benchmark_model, ExecuteNetwork, onnxruntime_perf_test, benchmark_app, benchncnn, trtexec, executor_runner "
    "or llama-bench, or a VLab report"
)


def read_log(name: str, data: bytes) -> list[Measurement | EdgemeterError]:
    """One result for each run. A failed run gives its error in its place."""
    text = clean(decode_text(name, data))
    if "inference_latency" in text and (report := without_comments(text)).lstrip().startswith("{"):
        try:
            found = vlab.read(name, decode_json(report))
        except msgspec.DecodeError as error:
            raise EdgemeterError(
                name, f"the VLab report is not whole JSON ({brief(error)})", "Save it again"
            ) from error
        if cause := inconsistency(found):
            raise EdgemeterError(name, f"in `inference_latency`, {cause}", "Download the report again")
        return [with_verdict(found)]
    if trtexec.is_export(text):
        tests = read_run(trtexec.EXPORT, name, text)
        return [with_verdict(each) if isinstance(each, Measurement) else each for each in tests]
    runs = list(_runs(text))
    if not runs and (profile := op_profile.proto_layers(data)):
        return [_profile_alone(profile[0] or name, profile[1])]
    if not runs:
        raise EdgemeterError(name, "no benchmark's output is recognised in it", f"Give a log of {_KNOWN}")
    results: list[Measurement | EdgemeterError] = []
    for line, parser, run in runs:
        for result in read_run(parser, name, run):
            if isinstance(result, Contradiction):
                results.append(EdgemeterError(name, f"line {line + result.line}: {result.cause}", result.fix))
            elif isinstance(result, EdgemeterError):
                where = f"the run at line {line}: " if len(runs) > 1 else ""
                results.append(EdgemeterError(name, where + result.cause, result.fix))
            elif not (parser is option_summary.PARSER and option_summary.merge(results, with_verdict(result))):
                results.append(with_verdict(result))
    return results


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


def with_verdict(found: Measurement) -> Measurement:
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


def _profile_alone(model: str, layers: list[Layer]) -> Measurement:
    delegate, delegation = op_profile.profiled_delegation(layers)
    return Measurement(
        model=model,
        setup=Setup(runtime=benchmark_model.TOOL, delegate=delegate),
        latency_ms=None,
        statistic=None,
        tool=benchmark_model.TOOL,
        delegation=delegation,
        layers=tuple(layers),
        warnings=("the file has only an op profile",),
    )


def _runs(text: str) -> Iterator[tuple[int, LogParser, str]]:
    """Each run's first line, its tool and its text."""
    lines = text.split("\n")
    for start, end, parser in _spans([line[:_SEARCHED] for line in lines]):
        yield start + 1, parser, "".join(line[: parser.max_line] + "\n" for line in lines[start:end])


def _spans(lines: list[str]) -> Iterator[tuple[int, int, LogParser]]:
    """Stage 0 of a run is its command line, and the tool's own stages follow."""
    patterns = [
        (tool, [re.compile(p) for p in (tool.positional or command_pattern(tool.command), *tool.stages, tool.evidence)])
        for tool in _DIALECTS
    ]
    anything = re.compile("|".join(f"(?:{pattern.pattern})" for _, each in patterns for pattern in each))
    start, current, reached = 0, None, -1
    for index, line in enumerate(lines):
        if not anything.search(line) or line.lstrip().startswith("usage:"):
            continue
        parser, stages = next((d, found) for d, each in patterns if (found := _matching(each, line)))
        if stages == [len(parser.stages) + 1]:  # evidence, which has no place in the order
            if parser.has_rows and current and parser is not current:
                while lines[index - 1].strip() in ("[", "{"):
                    index -= 1
                yield start, index, current
                start, current, reached = index, None, -1
            current = current or parser
            reached = max(reached, 1) if parser.has_rows else reached
            continue
        if (parser is current and parser.is_list) or _is_from_a_delegate(current, reached, line):
            continue
        onward = next((stage for stage in stages if stage > reached), None)
        if current and (parser is not current or onward is None):
            # A command that only echoes or wraps the next is no run of its own.
            if reached != 0 or index - start > 2:
                yield start, index, current
                start = index
            onward = stages[0]
        current, reached = parser, stages[0] if onward is None else onward
    if current:
        yield start, len(lines), current


def _is_from_a_delegate(current: LogParser | None, reached: int, line: str) -> bool:
    """As benchmark_model's delegate, Arm NN prints its own start while the model loads, and its own end."""
    is_loading = reached <= 1 + benchmark_model.PARSER.stages.index("Loaded model ")
    return current is benchmark_model.PARSER and ("Shutdown time:" in line or (is_loading and "ArmNN v" in line))


def _matching(patterns: list[re.Pattern[str]], line: str) -> list[int]:
    return [stage for stage, pattern in enumerate(patterns) if pattern.search(line)]
