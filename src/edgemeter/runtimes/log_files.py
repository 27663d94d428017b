"""Recognising a log by its content, and splitting it into its runs."""

import re
from collections.abc import Iterator

from edgemeter.records.errors import EdgemeterError
from edgemeter.records.files import decode_text
from edgemeter.records.registry import Registry, records_in
from edgemeter.records.results.measurement import Measurement
from edgemeter.runtimes.logs.checking import read_run, with_noise
from edgemeter.runtimes.logs.text import Contradiction, LogParser, clean, command_pattern

# A line that several could have printed is taken for the earliest one's.
_MODULES = """
logs.vlab benchmark_model.option_summary benchmark_model.log armnn.log onnxruntime.log openvino.log ncnn.log
tensorrt.log executorch.log llama_cpp.log
"""
LOGS = Registry("log", LogParser, records_in("edgemeter.runtimes.{}:PARSER", _MODULES))
_SEARCHED = 20_000  # characters of a line, for the signs of a tool


def read_log(name: str, data: bytes) -> list[Measurement | EdgemeterError]:
    """One result for each run. A failed run gives its error in its place."""
    text = clean(decode_text(name, data))
    for parser in LOGS:
        if parser.read_export and (exported := parser.read_export(name, text, data)):
            return [with_noise(each) if isinstance(each, Measurement) else each for each in exported]
    if not (runs := list(_runs(text))):
        known = ", ".join(parser.name for parser in LOGS if not parser.merge)
        raise EdgemeterError(name, "no benchmark's output is recognised in it", f"Give the output of one of {known}")
    results: list[Measurement | EdgemeterError] = []
    for line, parser, run in runs:
        for result in read_run(parser, name, run):
            if isinstance(result, Contradiction):
                results.append(EdgemeterError(name, f"line {line + result.line}: {result.cause}", result.fix))
            elif isinstance(result, EdgemeterError):
                where = f"the run at line {line}: " if len(runs) > 1 else ""
                results.append(EdgemeterError(name, where + result.cause, result.fix))
            elif not (parser.merge and parser.merge(results, with_noise(result))):
                results.append(with_noise(result))
    return results


def _runs(text: str) -> Iterator[tuple[int, LogParser, str]]:
    """Each run's first line, its tool and its text."""
    lines = text.split("\n")
    for start, end, parser in _spans([line[:_SEARCHED] for line in lines]):
        yield start + 1, parser, "".join(line[: parser.max_line] + "\n" for line in lines[start:end])


def _spans(lines: list[str]) -> Iterator[tuple[int, int, LogParser]]:
    """Stage 0 of a run is its command line, and the tool's own stages follow."""
    patterns = [
        (tool, [re.compile(p) for p in (tool.positional or command_pattern(tool.command), *tool.stages, tool.evidence)])
        for tool in LOGS
    ]
    anything = re.compile("|".join(f"(?:{pattern.pattern})" for _, each in patterns for pattern in each))
    start = 0
    current = None
    reached = -1
    for index, line in enumerate(lines):
        if not anything.search(line) or line.lstrip().startswith("usage:"):
            continue
        parser, stages = next((d, found) for d, each in patterns if (found := _matching(each, line)))
        if stages == [len(parser.stages) + 1]:  # evidence, which has no place in the order
            if parser.has_rows and current and parser is not current:
                while lines[index - 1].strip() in ("[", "{"):
                    index -= 1
                yield start, index, current
                start = index
                current = None
                reached = -1
            current = current or parser
            reached = max(reached, 1) if parser.has_rows else reached
            continue
        if current and ((parser is current and current.is_list) or current.is_own_line(reached, line)):
            continue
        onward = next((stage for stage in stages if stage > reached), None)
        if current and (parser is not current or onward is None):
            # A command that only echoes or wraps the next is no run of its own.
            if reached != 0 or index - start > 2:
                yield start, index, current
                start = index
            onward = stages[0]
        current = parser
        reached = stages[0] if onward is None else onward
    if current:
        yield start, len(lines), current


def _matching(patterns: list[re.Pattern[str]], line: str) -> list[int]:
    return [stage for stage, pattern in enumerate(patterns) if pattern.search(line)]
