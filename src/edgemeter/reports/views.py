"""What is shown of a result. The terminal, the page, Markdown and a notebook each lay the same View out."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from edgemeter.records.durations import ms
from edgemeter.records.quantities import ENERGY, MB, MEMORY, megabytes
from edgemeter.records.results.measurement import in_words
from edgemeter.records.runtimes import processor_of, runtime_title
from edgemeter.records.setup import Setup

if TYPE_CHECKING:
    from edgemeter.predictor.prediction import KernelCost, Prediction
    from edgemeter.records.results.advice import Advice
    from edgemeter.records.results.comparison import Comparison
    from edgemeter.records.results.measurement import Delegation, Layer, Measurement

TOP = 10
_BARS, _SPARKS = "▁▂▃▄▅▆▇█", 40


class Table(NamedTuple):
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    align: str  # a `<` or a `>` for each column
    shares: Sequence[float] = ()  # for a bar in each row
    cuts_names: bool = True  # the first column may be cut short


class View(NamedTuple):
    kind: str
    title: str
    figure: str
    caption: str
    facts: Sequence[tuple[str, str]]
    tables: Sequence[Table] = ()
    runtime: str = ""  # that the figure is for
    verdict: str | None = None  # against a budget
    reason: str | None = None


def has_view(record: object) -> bool:
    return type(record).__name__ in _VIEWS


def view_of(record: object, top: int = TOP) -> View:
    """`top` is the most rows of a table of layers."""
    view = _VIEWS[type(record).__name__](record, top)
    if setup := getattr(record, "setup", None):
        view = view._replace(runtime=runtime_in(setup))
    if reason := getattr(record, "verdict_reason", None):
        view = view._replace(verdict=getattr(record, "verdict", None), reason=reason)
    return view


def runtime_in(setup: Setup) -> str:
    title, processor = runtime_title(setup) or "", processor_of(setup)
    return f"{title} on the {processor.upper()}" if title and processor and processor != "cpu" else title


def counts(counts: Mapping[str, int | None]) -> str:
    ranked = sorted(counts.items(), key=lambda item: -(item[1] or 0))
    return ", ".join(name if count is None else f"{count} {name}" for name, count in ranked)


def speeds(found: "Measurement | Prediction") -> list[tuple[str, str]]:
    """A language model's, by name."""

    def speed(phase: str, count: int | None) -> str:
        low, high = (getattr(found, f"{phase}_tokens_per_s_{end}", None) for end in ("low", "high"))
        limit = {"bandwidth": "memory bandwidth", "compute": "compute"}.get(getattr(found, f"{phase}_limit", ""))
        text = f"{count:,} tokens at {getattr(found, f'{phase}_tokens_per_s'):.1f} tokens/s"
        return text + (f" ({low:.1f} to {high:.1f})" if low else "") + (f"; {limit} is the limit" if limit else "")

    rows = [("generates", speed("decode", found.new_tokens))] if found.decode_tokens_per_s else []
    rows += [("reads the prompt", speed("prefill", found.prompt_tokens))] if found.prefill_tokens_per_s else []
    rows += [("first token", ms(found.first_token_ms))] if found.first_token_ms else []
    if factor := found.real_time_factor:
        pace = "faster" if factor < 1 else "slower"
        rows.insert(
            0, ("real-time factor", f"{factor:.3g}, for {found.audio_seconds:.3g} s of audio: {pace} than real time")
        )
    return rows


def _steps(found: "Measurement | Prediction") -> list[Table]:
    """A reply's two phases are among its speeds already."""
    if {step.name for step in found.steps} <= {"prefill", "decode"}:
        return []
    shares = [step.latency_ms / (found.latency_ms or 1) for step in found.steps]
    has_units = len({step.unit for step in found.steps}) > 1
    rows = [
        (step.name, *[step.unit or ""] * has_units, f"{step.calls:,}", f"{step.latency_ms:.3f}", f"{share:.1%}")
        for step, share in zip(found.steps, shares, strict=True)
    ]
    return [
        Table(
            "Steps", ("step", *["on"] * has_units, "calls", "ms", "share"), rows, "<" * (1 + has_units) + ">>>", shares
        )
    ]


def _sustained(found: "Measurement") -> list[tuple[str, str]]:
    if not (found.sustained_ms and found.sustained_start_ms):
        return []
    change = (
        f"{found.sustained_ms / found.sustained_start_ms - 1:+.0%} on the {ms(found.sustained_start_ms)} at its start"
    )
    rows = [("sustained", f"{ms(found.sustained_ms)} after {found.timeline[-1].seconds:,.0f} s, {change}")]
    for name, unit, values in series_of(found):
        rows.append((f"  {name}", f"{_sparkline(values)}  {min(values):.4g} to {max(values):.4g} {unit}"))
    return rows


def series_of(found: "Measurement") -> list[tuple[str, str, list[float]]]:
    """Of a sustained run: the name, the unit and the values of each figure that the device gave throughout."""
    fields = {"latency_ms": ("time", "ms"), "clock_mhz": ("clock", "MHz"), "temperature_c": ("temperature", "°C")}
    every = [(*label, [getattr(moment, name) for moment in found.timeline]) for name, label in fields.items()]
    return [each for each in every if each[2] and None not in each[2]]


def _sparkline(values: Sequence[float]) -> str:
    """Its height is at least a tenth of the values, so that a steady run looks flat."""
    low, step = min(values), -(-len(values) // _SPARKS)
    height = max(max(values) - low, low / 10) or 1
    return "".join(_BARS[round((each - low) / height * (len(_BARS) - 1))] for each in values[::step])


def total(found: "Prediction | Measurement") -> str:
    return ms(found.latency_ms) + (" or more" if getattr(found, "lower_bound", False) else "")


def _shape(shape: Sequence[int] | None) -> str:
    return "x".join(map(str, shape or ()))


def _millions(macs: int | None) -> str:
    return f"{macs / 1e6:,.1f}M" if macs else ""


def _dims(found: "Prediction | Measurement") -> list[tuple[str, str]]:
    return [("sizes", ", ".join(f"{name}={size}" for name, size in found.dims.items()))] if found.dims else []


def _kernels(parts: "Sequence[Layer | KernelCost]", top: int) -> list[Table]:
    whole, ranked = sum(part.latency_ms for part in parts) or 1.0, sorted(parts, key=lambda part: -part.latency_ms)
    has_sizes = any(getattr(part, "shape", None) for part in parts)

    def described(part: Any) -> tuple[str, ...]:
        sizes = (_shape(part.shape), _millions(part.macs)) if has_sizes else ()
        return getattr(part, "module", "") or part.name, part.op or "", *sizes

    rows = [(described(part), part.latency_ms) for part in ranked[:top]]
    if rest := ranked[top:]:
        rows.append(((f"{len(rest)} more", *[""] * (1 + 2 * has_sizes)), sum(part.latency_ms for part in rest)))
    columns = "kernel", "op", *("output", "multiply-adds") * has_sizes, "ms", "share"
    body = [(*cells, f"{time:.3f}", f"{time / whole:.1%}") for cells, time in rows]
    align, shares = "<<" + ">" * (len(columns) - 2), [time / whole for _, time in rows]
    return [Table("Slowest kernels", columns, body, align, shares)] if top and parts else []


def _modules(found: "Prediction", top: int) -> list[Table]:
    from edgemeter.diagnosis.tree import tree

    totals = tree(found.kernels, top * 3 // 2) if top else []
    shares = [total.latency_ms / found.latency_ms for total in totals]
    rows = [
        ("  " * each.depth + each.module, _millions(each.macs), f"{each.latency_ms:.3f}", f"{share:.1%}")
        for each, share in zip(totals, shares, strict=True)
    ]
    columns = "module", "multiply-adds", "ms", "share"
    return [Table("Time by module", columns, rows, "<>>>", shares, cuts_names=False)] if len(rows) > 1 else []


def _runtimes_own(found: "Measurement | Prediction") -> str:
    return f", and {found.runtime_memory_mb:.0f} MB for the runtime itself" if found.runtime_memory_mb else ""


def _runs(found: "Measurement") -> list[tuple[str, str]]:
    peak_mb = found.peak_memory_mb
    spread = {"min": found.min_ms, **(found.percentiles_ms or {}), "max": found.max_ms}
    return [
        ("start", f"load {ms(found.load_ms)}, first run {ms(found.first_run_ms)}"),
        ("runs", f"{found.runs or 'unknown'}, mean {ms(found.mean_ms)}, deviation {ms(found.std_ms)}"),
        ("spread", ", ".join(f"{name} {ms(value)}" for name, value in spread.items())),
        ("memory", "unknown" if peak_mb is None else f"{megabytes(peak_mb)} at the peak{_runtimes_own(found)}"),
    ]


def _counters(found: "Measurement") -> list[tuple[str, str]]:
    return [(name.replace("_", " "), f"{count:,}") for name, count in found.counters.items()]


def _measurement(found: "Measurement", top: int) -> View:
    rows = [
        *_sustained(found),
        *speeds(found),
        *_dims(found),
        ("setup", str(found.setup)),
        *(_counters(found) or _runs(found)),
    ]
    if found.pace_ms:
        rows.append(("pacing", f"{ms(found.pace_ms)} before each run"))
    if found.delegation:
        rows.append(("delegate", _coverage(found.delegation)))
    if built := found.compilation:
        difference = built.max_difference
        rows.append(("outputs", "not checked" if difference is None else f"largest difference {difference:.3g}"))
        if built.untuned_ms and found.latency_ms:
            trials = (
                f"{built.trials} trials, {built.new_trials} new, on {built.tuned_kernels} of {built.kernels} kernels"
            )
            rows.append(
                ("tuning", f"{found.latency_ms / built.untuned_ms:.2f} of the untuned {ms(built.untuned_ms)}; {trials}")
            )
            rows.append(("records", str(built.records)))
    if found.temperature_c is not None:
        rows.append(("heat", f"{found.temperature_c:.0f} °C at the end" + (", throttled" if found.throttled else "")))
    return View(
        "Measurement",
        found.model,
        ms(found.latency_ms),
        in_words(found.statistic),
        rows,
        _steps(found) + _kernels(found.layers, top),
    )


def _coverage(found: "Delegation") -> str:
    taken, left, parts = found.delegated_ops, found.fallback_ops, found.partitions
    said = [
        f"took {taken} of {taken + left} ops" if taken is not None and left is not None else "",
        f"{parts} partition{'s' if parts != 1 else ''}" if parts is not None else "",
        f"left {counts(found.fallback)}" if found.fallback else ("left nothing" if left == 0 else ""),
    ]
    return "; ".join(filter(None, said))


def _prediction(found: "Prediction", top: int) -> View:
    rows = [*speeds(found), *_dims(found), ("predictor", f"{found.predictor} ({found.setup})")]
    if found.precision:
        rows.append(("as if quantized to", found.precision))
    if memory := MEMORY.of(found):
        peak, low, high = map(megabytes, memory)
        context = f", with room for {found.context:,} tokens" if found.context else ""
        rows.append(("memory", f"{peak} at the peak (90% interval {low} to {high}){context}{_runtimes_own(found)}"))
    if found.flash_mb:
        rows.append(("flash", f"{megabytes(found.flash_mb)}, for the weights and the runtime"))
    if energy := ENERGY.of(found):
        mj, low, high = map(ENERGY.shown, energy)
        includes = f", for {found.energy_includes}" if found.energy_includes else ""
        rows.append(("energy", f"{mj} a run (90% interval {low} to {high}){includes}"))
    if found.check_command:
        rows.append(("to check it", found.check_command))
    if found.free:
        rows.append(("takes no time", counts(found.free)))
    figure, caption = ms(found.latency_ms), f"90% interval {ms(found.low_ms)} to {ms(found.high_ms)}"
    if found.unsupported:
        figure += f" plus the unknown time of {', '.join(found.unsupported)}"
    return View(
        "Prediction",
        found.model,
        figure,
        caption,
        rows,
        _steps(found) + _modules(found, top) + _kernels(found.kernels, top),
    )


def _comparison(found: "Comparison", top: int) -> View:
    low, high = (f"{each - 1:+.1%}" for each in (found.ratio_low, found.ratio_high))
    verdict = {"same": "no change", "unsure": "too close to call"}.get(found.verdict, found.verdict)
    facts = [
        ("base", f"{ms(found.base_ms)}, {found.base}"),
        ("new", f"{ms(found.new_ms)}, {found.new}"),
        ("predicted by", f"{found.predictor} ({found.setup})")
        if found.predictor
        else ("run on" if found.setup.simulator else "measured on", str(found.setup)),
        *([("unchanged", f"{found.unchanged:,} kernel{'s' * (found.unchanged > 1)}")] if found.unchanged else []),
        *([("why it fails", found.passed_reason)] if found.passed_reason and not found.passed else []),
    ]
    rows: list[Sequence[str]] = [
        (c.name, c.kind, c.op, _shape(c.shape), f"{c.base_ms:.3f}", f"{c.new_ms:.3f}", f"{c.new_ms - c.base_ms:+.3f}")
        for c in found.changes[:top]
    ]
    if rest := found.changes[top:]:
        before, after = sum(each.base_ms for each in rest), sum(each.new_ms for each in rest)
        rows.append((f"{len(rest)} more", "", "", "", f"{before:.3f}", f"{after:.3f}", f"{after - before:+.3f}"))
    columns = "module", "change", "largest op", "its output", "base ms", "new ms", "gap ms"
    title = "Latency"
    if found.max_slower is not None:
        title = f"{'PASS' if found.passed else 'FAIL'} (limit {100 * found.max_slower:+g}%)"
    figure, tables = (
        f"{found.ratio - 1:+.1%}, {verdict}",
        [Table("Changes", columns, rows, "<<<>>>>")] * bool(rows and top),
    )
    return View("Comparison", title, figure, f"90% interval {low} to {high}", facts, tables)


def _outlook(found: "Advice") -> str:
    from edgemeter.records.results.advice import budget_words

    budget = f"the budget of {budget_words(found)}"
    verdicts = {option.verdict for option in found.options}
    if found.fits:
        return f"it is within {budget} already"
    if found.max_ms and found.latency_ms > found.max_ms:
        state = f"{ms(found.latency_ms - found.max_ms)} over {budget}"
    elif found.max_mb and found.memory_mb and found.memory_mb > found.max_mb:
        state = f"{megabytes(found.memory_mb - found.max_mb)} over {budget}"
    else:
        state = f"it is not sure to be within {budget}"
    if "fits" in verdicts:
        return f"{state}; {'any one of these options fits' if len(verdicts) == 1 else 'some of these options fit'}"
    if verdicts - {"over"}:
        return f"{state}; these options may be within it, and only a measurement can tell"
    if found.verdict != "over":
        return state
    return f"no change that was tried brings it within {budget}" + ("; these come nearest" if verdicts else "")


def _advice(found: "Advice", top: int) -> View:
    options = found.options
    facts = [("predictor", f"{found.predictor} ({found.setup})")]
    facts += [("measured", ms(found.measured_ms))] if found.measured_ms else []
    facts += [("memory", f"{megabytes(found.memory_mb)} at the peak")] if found.max_mb and found.memory_mb else []
    facts += [("accuracy", "not estimated: check it after any change")] if options else []
    is_measured, has_files = found.measured_ms is not None, any(option.file for option in options)
    rows: list[Sequence[str]] = []
    for number, each in enumerate(options, 1):
        first, *others = each.change.split("; ")
        cells = [ms(each.latency_ms), f"{each.low_ms:.3g} to {each.high_ms:.3g}", *[ms(each.measured_ms)] * is_measured]
        cells += [_memory(each)] if found.max_mb else []
        cells += [each.verdict or "", "yes" if each.retrain else "no", *[each.file or ""] * has_files]
        rows += [[f"{number}. {first}", *cells], *([f"   and {other}", *[""] * len(cells)] for other in others)]
    columns = ["option", "predicted", "90% interval", *["measured"] * is_measured, *["memory"] * bool(found.max_mb)]
    align = "<" + ">" * (len(columns) - 1) + "<" * (2 + has_files)
    table = Table("Options", [*columns, "budget", "retrain", *["file"] * has_files], rows, align, cuts_names=False)
    tables = [table] * bool(rows) + _peak_tensors(found, top)
    return View("Advice", found.model, ms(found.latency_ms), _outlook(found), facts, tables)


def _peak_tensors(found: "Advice", top: int) -> list[Table]:
    rows = [
        (each.name, each.op or "input", _shape(each.shape), each.dtype, megabytes(each.bytes / MB))
        for each in found.peak_tensors[:top]
    ]
    return [Table("Tensors at the peak", ("tensor", "made by", "shape", "type", "size"), rows, "<<>>>")] * bool(rows)


def _sweep(results: "Sequence[Prediction | Measurement]", top: int) -> View:
    """An error among them is left out."""
    points = [result for result in results if hasattr(result, "setup")]
    every = [
        {"model": point.model, "predictor": getattr(point, "predictor", "")}
        | {name: str(size) for name, size in point.dims.items()}
        | {"threads": str(point.setup.threads or ""), "latency": total(point), "90% interval": _interval(point)}
        | {"memory": _memory(point), "budget": point.verdict or "", "noisy": "yes" * bool(getattr(point, "noisy", 0))}
        for point in points
    ]
    names = dict.fromkeys(name for row in every for name in row)
    shared = {name: every[0][name] for name in ("model", "predictor") if len({row[name] for row in every}) == 1}
    columns = [name for name in names if name not in shared and any(row.get(name) for row in every)]
    rows = [[row.get(name, "") for name in columns] for row in every]
    times = [point.latency_ms or 0.0 for point in points]
    align = "".join("<" if name in ("model", "predictor") else ">" for name in columns)
    table = Table("Points", columns, rows, align, [time / (max(times) or 1) for time in times])
    figure = f"{ms(min(times))} to {ms(max(times))}" if times else "no results"
    facts = [("predictor", shared["predictor"])] if shared.get("predictor") else []
    return View("Sweep", shared.get("model", "Results"), figure, f"{len(rows)} points", facts, [table] * bool(rows))


def _interval(found: Any) -> str:
    return f"{found.low_ms:.3g} to {found.high_ms:.3g}" if hasattr(found, "low_ms") else ""


def _memory(found: Any) -> str:
    peak_mb = found.memory_mb if hasattr(found, "memory_mb") else found.peak_memory_mb
    return "" if peak_mb is None else megabytes(peak_mb)


# By the name of the class, so that showing one kind of result imports no other.
_VIEWS: dict[str, Callable[[Any, int], View]] = {
    "Measurement": _measurement,
    "Prediction": _prediction,
    "Comparison": _comparison,
    "Advice": _advice,
    "Results": _sweep,
}
