"""Devices against models, as one who must decide reads them. A report opens on this, and the site shows it."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from edgemeter.diagnosis.layers import Result
from edgemeter.predicting.by_device import preference
from edgemeter.predictor.file import PredictorFile
from edgemeter.predictor.prediction import Prediction
from edgemeter.records.budget import Budget, rank
from edgemeter.records.doubts import of_kind
from edgemeter.records.hardware import Hardware, hardware_named
from edgemeter.records.quantities import ENERGY, megabytes
from edgemeter.records.runtimes import processor_of, runtime_title
from edgemeter.reports.by_device import VERDICTS, facts_of, units_table
from edgemeter.reports.sheets import Sheet
from edgemeter.reports.views import Table, View, total, view_of

MAX_LINES = 1000

_LIMITS = {"max_ms": "ms", "min_fps": "fps", "min_tokens_per_s": "tokens/s", "max_mb": "MB", "max_mj": "mJ"}
_DETAILED = 8  # rows of a table of modules
_MOST_CURVES = 4
_MOST_TICKS = 5
_COLUMNS = "latency_ms low_ms high_ms fps decode_tokens_per_s memory_mb energy_mj verdict verdict_reason basis"


class Scale(NamedTuple):
    """A logarithmic axis."""

    low: float
    high: float

    def at(self, value: float) -> float:
        """In percent of its length."""
        return round(100 * math.log(min(max(value, self.low), self.high) / self.low, self.high / self.low), 2)

    def ticks(self) -> list[float]:
        powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
        for steps in ((1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1, 3), (1,)):
            every = (step * 10.0**power for power in powers for step in steps)
            if len(found := [each for each in every if 4 < self.at(each) < 96]) <= _MOST_TICKS:
                break
        return found[:: math.ceil(len(found) / _MOST_TICKS) or 1]


class Line(NamedTuple):
    """One model on one device."""

    label: str  # of the model
    results: Sequence[Result]  # one for each unit and runtime, the best first

    @property
    def best(self) -> Result:
        return self.results[0]

    @property
    def unit(self) -> str:
        setup = self.best.setup
        processor = processor_of(setup)
        where = (
            f"{setup.threads} threads" if processor == "cpu" and (setup.threads or 0) > 1 else (processor or "").upper()
        )
        return ", ".join(filter(None, (runtime_title(setup), where)))

    @property
    def obstacle(self) -> str | None:
        """Why the model cannot run there at all."""
        return next((each.message for each in of_kind("certain", getattr(self.best, "doubts", ()))), None)

    @property
    def outcome(self) -> str:
        """The verdict's name. Even with no budget, a model may be too large, or its figure may have no bound."""
        is_unbounded = of_kind("unbounded", getattr(self.best, "doubts", ()))
        return "over" if self.obstacle else self.best.verdict or ("unproven" if is_unbounded else "")

    @property
    def verdict(self) -> str:
        return "too large" if self.obstacle else VERDICTS.get(self.outcome, "")

    @property
    def memory(self) -> str:
        peak = self.best.memory_mb if isinstance(self.best, Prediction) else self.best.peak_memory_mb
        return megabytes(peak) if peak else ""

    @property
    def energy(self) -> str:
        return ENERGY.shown(mj) if (mj := getattr(self.best, "energy_mj", None)) else ""

    def estimate(self, *, by_tokens: bool) -> tuple[float, float, float]:
        """The figure and the ends of its interval. A measured one is its own ends."""
        names = "decode_tokens_per_s", "decode_tokens_per_s_low", "decode_tokens_per_s_high"
        value, *ends = (
            getattr(self.best, x, None) for x in (names if by_tokens else ("latency_ms", "low_ms", "high_ms"))
        )
        return value or 0.0, ends[0] or value or 0.0, ends[1] or value or 0.0

    def figures(self, *, by_tokens: bool) -> tuple[str, str]:
        value, low, high = self.estimate(by_tokens=by_tokens)
        interval = f"{rounded(low)} to {rounded(high)}" if low < high else "measured"
        return f"{value:,.1f} tokens/s" if by_tokens else total(self.best), interval

    def tables(self) -> list[Table]:
        """Its other units, and where its time goes."""
        units = [each for each in self.results if isinstance(each, Prediction)]
        return [units_table(units)] * (len(units) > 1) + list(view_of(self.best, _DETAILED).tables[:1]) if units else []


class Row(NamedTuple):
    name: str
    title: str
    facts: str
    lines: Sequence[Line]

    @property
    def change(self) -> str:
        """From the first of two models to the second."""
        times = [each.best.latency_ms or 0 for each in self.lines]
        return f"{times[1] / times[0] - 1:+.0%} time" if len(times) == 2 and all(times) else ""


class Curve(NamedTuple):
    title: str
    points: Sequence[tuple[int, float]]  # tokens in the cache, and tokens a second


class Decision(NamedTuple):
    models: Sequence[str]
    rows: Sequence[Row]  # the best first
    budget: Mapping[str, float]
    by_tokens: bool  # its figures are tokens a second, and not milliseconds
    trust: Mapping[str, str]  # a line for each predictor

    @property
    def limit(self) -> float | None:
        """The budget, in the unit of the figures."""
        budget = Budget(**self.budget)
        return budget.min_tokens_per_s if self.by_tokens else budget.tightest_ms

    @property
    def lines(self) -> list[Line]:
        return [line for row in self.rows for line in row.lines]

    def scale(self) -> Scale:
        """It spares no room for devices that the model is too large for."""
        shown = [line for line in self.lines if not line.obstacle] or self.lines
        estimates = (line.estimate(by_tokens=self.by_tokens) for line in shown)
        values = list(filter(None, (self.limit, *chain.from_iterable(estimates))))
        return Scale(min(values, default=1) / 1.25, max(values, default=1) * 1.25)

    def tag(self, line: Line) -> str:
        """What tells the models apart."""
        if len(self.models) == 2:
            return "AB"[self.models.index(line.label)]
        return line.label if len(self.models) > 2 else ""

    def curves(self) -> list[Curve]:
        """Of a language model's speed against its context, on the best devices."""
        found = [
            Curve(f"{row.title} {self.tag(line)}".strip(), points)
            for row in self.rows
            for line in row.lines
            if (points := getattr(line.best, "decode_by_context", ()))
        ]
        return found[:_MOST_CURVES]

    def view(self) -> View:
        facts = list(zip("AB", self.models, strict=False)) if len(self.models) == 2 else []
        if self.budget:
            facts.append(("budget", " and ".join(f"{value:g} {_LIMITS[key]}" for key, value in self.budget.items())))
        title = " against ".join(self.models) if len(self.models) <= 2 else f"{len(self.models):,} models"
        return View("Summary", title, *self._headline(), facts)

    def _headline(self) -> tuple[str, str]:
        lines = self.lines
        if len(lines) == 1 and lines[0].verdict:
            figure, _ = lines[0].figures(by_tokens=self.by_tokens)
            return lines[0].verdict.capitalize(), f"{figure} on {self.rows[0].title}"
        if verdicts := Counter(line.best.verdict for line in lines if line.best.verdict):
            fit = Counter(self.tag(line) for line in lines if line.best.verdict == "fits")
            missed = Counter(line.verdict for line in lines if line.verdict and line.outcome != "fits")
            others = ", ".join(f"{count} {words}" for words, count in missed.items())
            if len(self.models) == 2:
                return f"A fits on {fit['A']}, B on {fit['B']}", f"of {_devices(len(self.rows))}"
            return f"{verdicts['fits']} of {len(lines)} fit", others
        if len(self.models) == 2 and (pairs := [row.lines for row in self.rows if row.change]):
            faster = sum((b.best.latency_ms or 0) < (a.best.latency_ms or 0) for a, b in pairs)
            winner = "B" if 2 * faster > len(pairs) else "A"
            return f"{winner} is faster", f"on {max(faster, len(pairs) - faster)} of {_devices(len(pairs))}"
        first = self.rows[0]
        among = f", the fastest of {_devices(len(self.rows))}" if len(self.rows) > 1 else ""
        best = min(first.lines, key=lambda line: _rank(line.best))
        return best.figures(by_tokens=self.by_tokens)[0], f"on {first.title}{among}"

    def sheet(self) -> Sheet:
        names = _COLUMNS.split()
        rows = [
            (row.name, row.title, line.label, getattr(line.best, "predictor", None), line.unit)
            + tuple(getattr(line.best, name, None) for name in names)
            for row in self.rows
            for line in row.lines
        ]
        return Sheet("Devices", ("device", "product", "model", "predictor", "unit", *names), rows)


def _devices(count: int) -> str:
    return f"{count} device{'s' if count != 1 else ''}"


def rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _rank(result: Result) -> tuple[float, ...]:
    if isinstance(result, Prediction):
        return preference(result)
    return rank(result.verdict) if result.verdict else 0, False, result.latency_ms or math.inf


def _label(result: Result) -> str:
    sizes = [f"{name}={size}" for name, size in result.dims.items()]
    precision = getattr(result, "precision", None)
    return ", ".join([result.model, *sizes, *[f"as {precision}"] * bool(precision)])


def _place(result: Result) -> Hardware:
    """A device that was asked for has all its units in one row. A predictor that was asked for has its own."""
    if not isinstance(result, Prediction):
        return Hardware(str(result.setup), str(result.setup))
    if result.device is None:
        return Hardware(f"{result.predictor}/{result.setup.threads}", result.predictor)
    name, at, clock = result.device.partition("@")
    known = hardware_named(name)
    return known._replace(name=result.device, product=known.product + f" at {clock}" * bool(at))


def decision_of(results: Sequence[Result], trust: Mapping[str, str]) -> Decision:
    grouped: dict[Hardware, dict[str, list[Result]]] = defaultdict(lambda: defaultdict(list))
    for result in results:
        grouped[_place(result)][_label(result)].append(result)
    models = list(dict.fromkeys(map(_label, results)))
    rows = [
        Row(
            place.name, place.product, facts_of(place), [Line(x, sorted(own[x], key=_rank)) for x in models if x in own]
        )
        for place, own in grouped.items()
    ]
    rows.sort(key=lambda row: min(_rank(line.best) for line in row.lines))
    budgets = {tuple(each.budget.items()) for each in results if isinstance(each, Prediction)}
    budget = dict(budgets.pop()) if len(budgets) == 1 else {}
    return Decision(models, rows, budget, all(each.decode_tokens_per_s for each in results), trust)


def trust_in(stored: PredictorFile) -> str:
    """Where a predictor's data came from, and how often it is right."""
    source = stored.credit or ("Simulated, not timed." if stored.setup.simulator else "Timed on the device by a build.")
    if not (scores := stored.validation):
        return f"{source} Its error on other models is unknown."
    right = f"{scores.within_10:.0%} are within 10%, and the interval holds {scores.covered:.0%}"
    return f"{source} Of {scores.count:,} models that it was not fitted to, {right}."
