"""The output of `llama-bench`: Markdown, CSV, JSON or JSON Lines. Columns go by their names, which change less."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, pairwise
from typing import Annotated, Any

import msgspec

from edgemeter.records.documents import finite_decoder
from edgemeter.records.errors import RunError, brief
from edgemeter.records.files import MAX_TEXT_BYTES
from edgemeter.records.results.measurement import Measurement, summary
from edgemeter.records.tokens import MAX_TOKENS
from edgemeter.runtimes.llama_cpp.settings import conditions
from edgemeter.runtimes.logs.text import LogParser, affinity, arguments_of, command_line, count, failure, option, word

TOOL, RUNTIME = "llama-bench", "llama.cpp"

Fields = dict[str, Any]  # of one test, by the names in its JSON

_MARKDOWN = r"^[ \t]*\|.*\btest *\|.*\bt/s *\|"
_RULE = re.compile(r"[-:| ]*")
_CSV = r"(?i:^(?=.*\bn_prompt\b)(?=.*\bavg_ts\b)[\w\" ]+([,;\t])[^{:\n]*$)"
_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}([.,\s][0-9]{3})+")
_TEST = re.compile(r"(?:pp ?([0-9]+))?\+?(?:tg ?([0-9]+))?(?: *@ *d([0-9]+))?")
# Where Markdown's name for a column is not JSON's.
_COLUMNS = {
    "model": "model_type",
    "backend": "backends",
    "threads": "n_threads",
    "ngl": "n_gpu_layers",
    "fa": "flash_attn",
    "dev": "devices",
    "embd": "embeddings",
    "nkvo": "no_kv_offload",
    "ncmoe": "n_cpu_moe",
    "nopo": "no_op_offload",
    "noh": "no_host",
    "sm": "split_mode",
    "ts": "tensor_split",
    "ot": "tensor_buft_overrides",
    "mmap": "use_mmap",
    "dio": "use_direct_io",
}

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
    n_threads: _Count | None = None
    test_time: str | None = None


def read(name: str, text: str) -> list[Measurement | RunError]:
    """One result for each test of one start of the tool."""
    command = command_line(TOOL, text)
    tests: list[tuple[Fields, Measurement]] = []
    damage = []
    arguments = arguments_of(TOOL, command)
    try:
        for fields in chain(_json(text), _csv(text), _markdown(text, arguments)):
            tests.append((fields, _measurement(name, fields, affinity(command))))
    except (ValueError, csv.Error, msgspec.ValidationError, RecursionError, OverflowError) as error:
        cause = f"test {len(tests) + 1} of {TOOL} is cut short or damaged ({brief(error, 100)})"
        damage = [RunError(name, cause, "Capture its output again")]
    results = _with_files(_once_each(tests), _files(arguments))
    has_failed = re.search(r"error: failed|failed to (load|create|run|decode)", text) or _is_unclosed(text)
    if not damage and (has_failed or not results):
        damage = [failure(name, TOOL, text, "its output ends early")]
    return [*results, *damage]


def _once_each(tests: list[tuple[Fields, Measurement]]) -> list[tuple[Fields, Measurement]]:
    """`-oe` prints each test again, in any format. The fullest formats come first, and are kept."""
    formats: dict[tuple[object, ...], int] = {}  # by a test's sizes and speed: the count of fields that it first had
    kept: list[tuple[Fields, Measurement]] = []
    for fields, found in tests:
        key = found.prompt_tokens, found.new_tokens, found.cached_tokens, f"{float(fields['avg_ts']):.2f}"
        is_repeat = "test_time" in fields and kept[-1:] == [(fields, found)]
        if formats.setdefault(key, len(fields)) == len(fields) and not is_repeat:
            kept.append((fields, found))
    return kept


def _files(arguments: str) -> list[str]:
    """`-m` may be repeated, and takes a list."""
    given = (option(f" {part}", "-m", "--model") for part in re.split(r"\s(?=-m\s|--model[\s=])", arguments)[1:])
    return [file for each in given for file in (each or "").split(",")]


def _with_files(tests: list[tuple[Fields, Measurement]], files: list[str]) -> list[Measurement]:
    """Markdown names no file. Each gets the same tests in turn, so only a table that shows that can be matched."""
    results = [found for _, found in tests]
    if not (files and all(files)) or len(tests) % len(files) or any("model_filename" in each for each, _ in tests):
        return results
    size = len(tests) // len(files)
    turns = [results[index * size : (index + 1) * size] for index in range(len(files))]
    sequences = {
        tuple((each.prompt_tokens, each.new_tokens, each.cached_tokens, each.setup) for each in turn) for turn in turns
    }
    if len(sequences) > 1 or any(len({each.model for each in turn}) > 1 for turn in turns):
        return results
    return [msgspec.structs.replace(each, model=file) for file, turn in zip(files, turns, strict=True) for each in turn]


def _is_unclosed(text: str) -> bool:
    return bool(re.search(r"^\[\s*$", text, re.MULTILINE)) and not re.search(r"^\]\s*$", text, re.MULTILINE)


def _markdown(text: str, arguments: str) -> Iterator[Fields]:
    """Other tables are passed over."""
    names: list[str] = []
    stated: Fields = {"n_threads": count(option(arguments, "-t", "--threads"))}
    stated |= {"build_number": word(r"^build: \w+ \(([0-9]+)\)", text)}
    stated |= {"flash_attn": option(arguments, "-fa", "--flash-attn")}
    lines = [line.strip() for line in text.split("\n") if line.lstrip().startswith("|")]
    for line, following in pairwise([*lines, "end"]):
        cells = [cell.strip() for cell in line.strip("|").split("|")]
        if re.match(_MARKDOWN, line):
            names = [_COLUMNS.get(cell, cell) for cell in cells]
        elif _RULE.fullmatch(following) and "-" in following:
            names = []
        elif names and not _RULE.fullmatch(line):
            row = _named(names, cells)
            if not (test := _TEST.fullmatch(row["test"])) or not line.endswith("|"):
                raise ValueError(f"{row['test']!r} is no test, or its row does not end")
            mean, *deviation = map(_decimal, re.findall(r"[0-9][0-9.,]*", row["t/s"]))
            sizes = dict(zip(("n_prompt", "n_gen", "n_depth"), test.groups("0"), strict=True))
            yield stated | row | sizes | {"avg_ts": mean, "stddev_ts": deviation[-1] if deviation else None}


def _decimal(number: str) -> str:
    """A speed always has decimals, so its last mark is the decimal one."""
    return re.sub(r"[.,\s](?=.*[.,])", "", number).replace(",", ".")


def _named(names: list[str], cells: list[str]) -> dict[str, str]:
    if len(cells) != len(names):
        raise ValueError(f"a row has {len(cells)} cells, and the header {len(names)}")
    return dict(zip(names, cells, strict=True))


def _csv(text: str) -> Iterator[Fields]:
    if not (header := re.search(_CSV, text, re.MULTILINE)):
        return
    first, *rows = csv.reader(text[header.start() :].split("\n"), delimiter=header[1], skipinitialspace=True)
    names = [name.strip().lower() for name in first]
    for row in (row for row in rows if len(row) > 5 and any(row) and row != first and row[0].lower() != "total"):
        fields = {key: value for key, value in _named(names, row).items() if value or key == "gpu_info"}
        wholes = {key: re.sub(r"\D", "", value) for key, value in fields.items() if _THOUSANDS.fullmatch(value)}
        yield fields | wholes | {key: _decimal(fields[key]) for key in ("avg_ts", "stddev_ts") if key in fields}


def _json(text: str) -> Iterator[Fields]:
    """Each object alone, since a run that fails leaves its list open."""
    decoder = finite_decoder()
    for start in re.finditer(r'\{\s*"\w+"\s*:', text):
        if not {"avg_ts", "n_prompt"}.isdisjoint(fields := decoder.raw_decode(text, start.start())[0]):
            yield fields


def _measurement(name: str, fields: Fields, cpus: tuple[int, ...] | None) -> Measurement:
    row = msgspec.convert(fields, _Row, strict=False)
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
    setup, warnings = conditions(fields)
    return Measurement(
        model=row.model_filename or row.model_type or name,
        setup=msgspec.structs.replace(
            setup,
            runtime=RUNTIME,
            runtime_version=f"b{row.build_number}" if row.build_number else None,
            threads=row.n_threads or None,
            cpu=row.cpu_info and row.cpu_info.strip(),
            cpus=setup.cpus or cpus,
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
        warnings=tuple(warnings),
        **figures,
    )


PARSER = LogParser(
    name=TOOL,
    command=TOOL,
    stages=(_MARKDOWN,),
    evidence=rf'"(?:build_commit|n_prompt|n_gen|avg_ts)"\s*:|{_CSV}',
    read=read,
    result="avg_ts|t/s",
    has_rows=True,
    max_line=MAX_TEXT_BYTES,
)
