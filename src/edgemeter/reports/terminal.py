"""Results as text. Names come from users' files, so nothing here is read as markup."""

import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from edgemeter.records.durations import ms
from edgemeter.records.errors import printable
from edgemeter.reports.views import TOP, View, counts, total, view_of

if TYPE_CHECKING:
    from edgemeter.predictor.file import PredictorFile
    from edgemeter.predictor.prediction import Prediction
    from edgemeter.records.registry import Plugin
    from edgemeter.records.results.device_report import DeviceReport
    from edgemeter.records.results.evaluation import Evaluation, Scores
    from edgemeter.records.results.inspection import Inspection

_NAME_WIDTH = 48
_BAR_WIDTH = 24
_MAX_ROWS = 100
_EVEN = 0.02  # of the estimate, by which the two sides of an interval may differ and be shown as one


def bar(share: float) -> str:
    """Always last on its line, where `styled` finds it."""
    return "#" * round(_BAR_WIDTH * min(max(share, 0), 1))


def styled(lines: Sequence[str]) -> list[str]:
    """For a terminal: the headline and each finding's title in bold, and the bars as blocks of colour."""
    bars = [re.sub(r"(?<=  )#+$", lambda found: f"\x1b[36m{'■' * len(found[0])}\x1b[0m", line) for line in lines]
    return [f"\x1b[1m{line}\x1b[0m" if i == 0 or re.match(r"[0-9]+\. ", line) else line for i, line in enumerate(bars)]


def table(rows: Iterable[Sequence[str]], align: str) -> list[str]:
    """`align` has a `<` or a `>` for each column."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  " + "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, align, widths, strict=True)).rstrip()
        for row in cells
    ]


def short(name: str) -> str:
    return name if len(name) <= _NAME_WIDTH else "..." + name[3 - _NAME_WIDTH :]


def lines(view: View) -> list[str]:
    head = f"{view.title}: {view.figure}" + (f" ({view.caption})" if view.caption else "")
    facts = [(view.verdict, view.reason or ""), *view.facts] if view.verdict else view.facts
    found = [printable(head + (f" with {view.runtime}" if view.runtime else "")), *table(facts, "<<")]
    for each in view.tables:
        rows = [[short(cell) if cell == row[0] and each.cuts_names else cell for cell in row] for row in each.rows]
        bars = [[*row, bar(share)] for row, share in zip(rows, each.shares or [0] * len(rows), strict=True)]
        found += ["", *table([[*each.columns, ""], *bars], each.align + "<")]
    return found


def result(record: object, top: int = TOP) -> list[str]:
    return lines(view_of(record, top))


def inspection(found: "Inspection") -> list[str]:
    rows = [
        (side, port.name, "shape unknown" if port.shape is None else str(list(port.shape)), port.dtype)
        for side, ports in (("input", found.inputs), ("output", found.outputs))
        for port in ports
    ]
    peak = "unknown" if found.peak_tensor_bytes is None else f"{found.peak_tensor_bytes:,} bytes"
    macs = "an unknown number of" if found.macs is None else f"{found.macs:,}"
    return [
        printable(
            f"{found.model}: {found.format}, {found.ops:,} ops, {macs} multiply-adds, {found.parameters:,} parameters"
        ),
        *table(rows, "<<<<"),
        f"  weights: {found.weights_bytes:,} bytes; live tensors at their peak: {peak}",
        *_on_a_microcontroller(found),
        printable(f"  ops: {counts(found.op_types)}"),
    ]


def _on_a_microcontroller(found: "Inspection") -> list[str]:
    facts = [
        found.arena_bytes and f"an arena of {found.arena_bytes:,} bytes",
        found.arena_bytes and found.flash_bytes and f"{found.flash_bytes:,} bytes of flash for the file",
        found.lacking_on_micro and f"no kernel for {', '.join(found.lacking_on_micro[:8])}",
    ]
    return [printable(f"  TFLite Micro: {'; '.join(str(each) for each in facts if each)}")] if any(facts) else []


def plugin(found: "Plugin") -> list[str]:
    return [printable(f"{found.kind:<11}{found.name:<16} {found.package or ''}")]


def device(found: "DeviceReport", *, details: bool) -> list[str]:
    setup = found.setup
    head = printable(found.name + (f" ({found.address})" if found.address != found.name else ""))
    if not (details and setup):
        return [head]
    clusters = (f"{','.join(map(str, c.cpus))} up to {(c.max_khz or 0) / 1000:g} MHz" for c in setup.clusters or ())
    rows = {
        "system": ", ".join(filter(None, (setup.product, setup.system, setup.device_abi))),
        "cpu": setup.cpu,
        "clusters": "; ".join(clusters),
        "governor": setup.governor,
        "clock": f"{setup.frequency_khz / 1000:g} MHz" if setup.frequency_khz else setup.governor and "not fixed",
        "temperature": setup.temperature_c and f"{setup.temperature_c:.0f} °C",
        "root": "yes" if setup.root else "no",
        "runtimes": ", ".join(setup.runtimes or ()) or "none",
    }
    if setup.runtime:
        rows["binary"] = f"{setup.runtime}, {setup.abi or 'ABI unknown'}, SHA-256 {setup.binary_sha256 or 'unknown'}"
    checks = [(check.name, "yes" if check.works else f"no: {check.cause}. {check.fix}.") for check in found.checks]
    facts = table([(name, str(value or "unknown")) for name, value in rows.items()], "<<")
    return [head, *facts, "It can", *(printable(f"  {name:<15} {answer}") for name, answer in checks)]


def wrote(path: object) -> list[str]:
    return [printable(f"wrote {path}")]


def side_by_side(
    predictors: Sequence[tuple[str, object]], rows: Sequence[tuple[str, Sequence["Prediction | None"]]]
) -> list[str]:
    """`predictors` are names with their setups."""

    def cell(found: "Prediction | None") -> str:
        if found is None:
            return "error"
        speed = f", {found.decode_tokens_per_s:.1f} tokens/s" if found.decode_tokens_per_s else ""
        return f"{total(found)} {_spread(found)}{speed} {found.verdict or ''}".strip()

    body = [(short(model), *map(cell, results)) for model, results in rows]
    grid = table([("model", *(name for name, _ in predictors)), *body], "<" + ">" * len(predictors))
    return [*grid, "", *table([(name, str(setup)) for name, setup in predictors], "<<")]


def _spread(found: "Prediction") -> str:
    down, up = 1 - found.low_ms / found.latency_ms, found.high_ms / found.latency_ms - 1
    if abs(up - down) <= _EVEN:
        return f"±{(up + down) / 2:.0%}"
    return f"({ms(found.low_ms).removesuffix(' ms')} to {ms(found.high_ms)})"


def _mark(found: "Prediction", max_ms: float | None) -> str:
    over = f"over {max_ms:g} ms" if max_ms and found.latency_ms > max_ms else "over the budget"
    return {"close": "too close to call", "over": over}.get(found.verdict or "", found.verdict or "")


def ranking(predictions: Sequence["Prediction"], max_ms: float | None, *, by_predictor: bool = False) -> list[str]:
    """Of models on one predictor, or of predictors for one model."""
    rows = [
        (
            each.predictor if by_predictor else short(each.model),
            total(each),
            f"{ms(each.low_ms)} to {ms(each.high_ms)}"
            + (f", {each.decode_tokens_per_s:6.1f} tokens/s" if each.decode_tokens_per_s else ""),
            _mark(each, max_ms),
        )
        for each in sorted(predictions, key=lambda each: each.latency_ms)
    ]
    return [
        printable(f"{predictions[0].model}, fastest first" if by_predictor else "Fastest first"),
        *table(rows, "<>><"),
    ]


def scores(found: "Scores") -> str:
    return (
        f"{found.within_10:.0%} within 10%, {found.within_5:.0%} within 5%, median error {found.median_error:.1%}, "
        f"{found.covered:.0%} inside their interval"
    )


def evaluation(found: "Evaluation") -> list[str]:
    shown = list(found.models)
    if len(shown) > _MAX_ROWS:
        shown = sorted(shown, key=lambda row: -abs(row.error))[: _MAX_ROWS // 5]
    body = [
        (
            short(row.model),
            ms(row.measured_ms),
            (">= " if row.unsupported else "") + ms(row.latency_ms),
            f"{row.error:+.1%}",
        )
        for row in shown
    ]
    lines = [*table([("model", "measured", "predicted", "error"), *body], "<>>>"), ""]
    lines[:0] = [f"the {len(shown)} largest errors (--json has all):"] if len(shown) < found.count else []
    lines.append(f"{found.count} model{'s' if found.count > 1 else ''}: {scores(found)}")
    if found.drift is None or found.raw is None:
        return [*lines, "not corrected for the device running faster or slower than at the build: that is unknown"]
    way = "slower" if found.drift > 1 else "faster"
    drift = f"these are corrected for the device running {abs(found.drift - 1):.1%} {way} than at the build"
    return [*lines, drift, f"without that correction: {scores(found.raw)}"]


def _validation(predictor: "PredictorFile") -> str:
    found = predictor.validation
    return f"on {found.count} networks that it did not train on: {scores(found)}" if found else "not validated"


def predictor_summary(name: str, predictor: "PredictorFile") -> list[str]:
    lines = [_validation(predictor), *predictor.notes]
    if done := predictor.calibration:
        lines[:1] = [
            f"calibrated from {done.source} on {done.count} measurement{'s' if done.count > 1 else ''}: "
            + (
                f"all predictions are now scaled by {done.factor:.3g}"
                if done.freedom == "one factor"
                else f"predictions are scaled by about {done.factor:.3g}, with a factor for each kind of layer"
            ),
            *[f"it started from {', '.join(f'{kin} ({share:.0%})' for kin, share in done.kin.items())}"]
            * bool(done.kin),
            f"before: {scores(done.before)}",
            f"after, {lines[0]}",
        ]
        if done.never_seen:
            lines.append(f"the measurements had no {', no '.join(done.never_seen)}; add a model with those you use")
    if energy := predictor.energy:
        power = f"{energy.float_watts:.3g} W in float and {energy.integer_watts:.3g} W in integers"
        lines.append(
            f"energy, from {energy.samples} runs: {power}" + (f", for {energy.includes}" if energy.includes else "")
        )
    for scaling in predictor.scalings:
        lines.append(
            f"with {scaling.threads} threads" + (f": {scores(scaling.validation)}" if scaling.validation else "")
        )
    lines += [f"it was fitted to {predictor.scope}"] if predictor.scope else []
    lines += (
        [predictor.credit + (f" Dated {predictor.date.partition('T')[0]}." if predictor.date else "")]
        if predictor.credit
        else []
    )
    return [printable(f"{name}: {predictor.setup}"), *(printable(f"  {line}") for line in lines)]


def predictor_list(predictors: Sequence[tuple[str, "PredictorFile"]]) -> list[str]:
    """A line for each, with its error on networks that it did not train on."""

    def row(name: str, stored: "PredictorFile") -> tuple[str, ...]:
        found = stored.validation
        errors = (f"{found.within_10:.0%}", f"{found.median_error:.1%}") if found else ("unknown",) * 2
        return name, *errors, str(stored.setup)

    return table([("name", "within 10%", "median error", "setup"), *(row(*each) for each in predictors)], "<>><")
