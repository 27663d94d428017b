"""The output of `llama-bench`: Markdown, CSV, JSON or JSON Lines. Columns go by their names, which change less."""

import csv
import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import Annotated, Any

import msgspec

from edgemeter.records.errors import RunError, brief
from edgemeter.records.measurement import Measurement, summary
from edgemeter.records.setup import Setup
from edgemeter.records.tokens import MAX_TOKENS
from edgemeter.runtimes.logs.text import LogParser, affinity, arguments_of, command_line, count, failure, option, word

TOOL, RUNTIME = "llama-bench", "llama.cpp"

_MARKDOWN = re.compile(r"^[ \t]*\|.*\btest *\|.*\bt/s *\|", re.MULTILINE)
_CSV = re.compile(r"^(?=.*\bn_prompt\b)(?=.*\bavg_ts\b)[\w\" ]+([,;\t])[^{:\n]*$", re.MULTILINE | re.IGNORECASE)
_TEST = re.compile(r"(?:pp ?([0-9]+))?\+?(?:tg ?([0-9]+))?(?: *@ *d([0-9]+))?")
_ON_THE_CPU = {"CPU", "BLAS", "RPC"}

_Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)]
_Positive = Annotated[float, msgspec.Meta(gt=0, le=1e18)]


class _Row(msgspec.Struct):
    n_prompt: _Count
    n_gen: _Count
    avg_ts: _Positive
    stddev_ts: Annotated[float, msgspec.Meta(ge=0, le=1e18)] | None = None
    n_depth: _Count = 0
    avg_ns: _Positive | None = None
    samples_ns: list[_Positive] = []
    model_filename: str | None = None
    model_type: str | None = None
    model_size: int | None = None
    model_n_params: int | None = None
    build_number: int | None = None
    cpu_info: str | None = None
    backends: str | None = None
    n_threads: _Count | None = None
    n_gpu_layers: int | None = None
    test_time: str | None = None


def is_log(text: str) -> bool:
    return (
        '"avg_ts"' in text
        or ("avg_ts" in text.lower() and bool(_CSV.search(text)))
        or ("t/s" in text and bool(_MARKDOWN.search(text)))
    )


def read(name: str, text: str) -> list[Measurement | RunError]:
    """One result for each test."""
    command, results = command_line(TOOL, text), list[Measurement | RunError]()
    try:
        for fields in chain(_markdown(text, arguments_of(TOOL, command)), _csv(text), _json(text)):
            results.append(_measurement(name, msgspec.convert(fields, _Row, strict=False), affinity(command)))
    except (ValueError, csv.Error, msgspec.ValidationError, RecursionError) as error:
        cause = f"test {len(results) + 1} of {TOOL} is cut short or damaged ({brief(error, 100)})"
        return [*results, RunError(name, cause, "Capture its output again")]
    has_failed = re.search(r"error: failed|failed to (load|create|run|decode)", text) or _is_unclosed(text)
    return [*results, failure(name, TOOL, text, "its output ends early")] if has_failed or not results else results


def _is_unclosed(text: str) -> bool:
    return bool(re.search(r"^\[\s*$", text, re.MULTILINE)) and not re.search(r"^\]\s*$", text, re.MULTILINE)


def _markdown(text: str, arguments: str) -> Iterator[dict[str, Any]]:
    names: list[str] = []
    model, build = option(arguments, "-m", "--model"), word(r"^build: \w+ \(([0-9]+)\)", text)
    for line in (each.strip() for each in text.split("\n") if each.lstrip().startswith("|")):
        cells = [cell.strip() for cell in line.strip("|").split("|")]
        if _MARKDOWN.match(line):
            names = cells
        elif names and not re.fullmatch(r"[-:| ]*", line):
            row = _named(names, cells)
            if not (test := _TEST.fullmatch(row["test"])) or not line.endswith("|"):
                raise ValueError(f"{row['test']!r} is no test, or its row does not end")
            mean, *deviation = re.findall(r"[0-9][0-9.]*", row["t/s"].replace(",", "."))
            yield dict(zip(("n_prompt", "n_gen", "n_depth"), test.groups("0"), strict=True)) | {
                "avg_ts": mean,
                "stddev_ts": deviation[-1] if deviation else None,
                "model_filename": model if model and "," not in model else None,
                "model_type": row.get("model"),
                "backends": row.get("backend"),
                "n_threads": row.get("threads") or count(option(arguments, "-t", "--threads")),
                "n_gpu_layers": row.get("ngl"),
                "build_number": build,
            }


def _named(names: list[str], cells: list[str]) -> dict[str, str]:
    if len(cells) != len(names):
        raise ValueError(f"a row has {len(cells)} cells, and the header {len(names)}")
    return dict(zip(names, cells, strict=True))


def _csv(text: str) -> Iterator[dict[str, Any]]:
    if not (header := _CSV.search(text)):
        return
    first, *rows = csv.reader(text[header.start() :].split("\n"), delimiter=header[1], skipinitialspace=True)
    names = [name.strip().lower() for name in first]
    for row in (each for each in rows if len(each) > 5 and any(each) and each != first and each[0].lower() != "total"):
        fields = {key: value for key, value in _named(names, row).items() if value}
        yield fields | {key: fields[key].replace(",", ".") for key in ("avg_ts", "stddev_ts") if key in fields}


def _json(text: str) -> Iterator[dict[str, Any]]:
    """Each object alone, since a run that fails leaves its list open."""
    for start in re.finditer(r'\{\s*"\w+"\s*:', text):
        if not {"avg_ts", "n_prompt"}.isdisjoint(fields := json.JSONDecoder().raw_decode(text, start.start())[0]):
            yield fields


def _measurement(name: str, row: _Row, cpus: tuple[int, ...] | None) -> Measurement:
    if not (total := row.n_prompt + row.n_gen):
        raise ValueError("it has no tokens")
    mean_ms = row.avg_ns / 1e6 if row.avg_ns else 1000 * total / row.avg_ts
    if not 0.999 < mean_ms * row.avg_ts / 1000 / total < 3:  # a mean of rates is never below the rate of the mean
        raise ValueError(f"{row.avg_ts:g} tokens/s does not fit {total} tokens in {mean_ms:g} ms")
    figures: dict[str, Any] = {"mean_ms": mean_ms, "std_ms": row.stddev_ts and mean_ms * row.stddev_ts / row.avg_ts}
    figures |= summary([ns / 1e6 for ns in row.samples_ns]) if row.samples_ns else {}
    if not (row.n_prompt and row.n_gen):  # a test of both tells neither
        figures["prefill_tokens_per_s" if row.n_prompt else "decode_tokens_per_s"] = row.avg_ts
        figures["first_token_ms"] = mean_ms if row.n_prompt else None
    on_gpu = row.n_gpu_layers != 0 and not _ON_THE_CPU.issuperset(re.findall(r"\w+", row.backends or ""))
    return Measurement(
        model=row.model_filename or row.model_type or name,
        setup=Setup(
            runtime=RUNTIME,
            runtime_version=f"b{row.build_number}" if row.build_number else None,
            delegate="gpu" if on_gpu else row.backends and "none",
            threads=row.n_threads or None,
            cpu=row.cpu_info and row.cpu_info.strip(),
            cpus=cpus,
        ),
        latency_ms=mean_ms,
        statistic="the tool's mean",
        tool=TOOL,
        model_bytes=row.model_size,
        parameters=row.model_n_params,
        date=row.test_time,
        prompt_tokens=row.n_prompt,
        new_tokens=row.n_gen,
        cached_tokens=row.n_depth,
        **figures,
    )


PARSER = LogParser(command=TOOL, stages=(), evidence="avg_ts", read=read, result="avg_ts|t/s")
