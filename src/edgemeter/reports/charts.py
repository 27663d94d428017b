"""Charts as inline SVG. Their colours are the page's variables, so they follow light and dark."""

import io
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from itertools import cycle, product
from typing import Any

from edgemeter.records.errors import printable
from edgemeter.records.results.measurement import Measurement
from edgemeter.records.results.preparation import TradeOff

# Stand-ins that Matplotlib accepts, each replaced by a CSS variable.
_INK, _FAINT, _FIRST, _SECOND = _COLOURS = "#010101", "#020202", "#030303", "#040404"
_VARIABLES = dict(zip(_COLOURS, ("ink", "line", "first", "second"), strict=True))
_STYLE = {
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.labelcolor", "ytick.labelcolor"), _INK),
    **dict.fromkeys(("axes.edgecolor", "grid.color", "xtick.color", "ytick.color"), _FAINT),
    **dict.fromkeys(("axes.spines.top", "axes.spines.right", "legend.frameon", "text.parse_math"), False),
    "svg.fonttype": "none",
    "font.size": 11,
    "axes.axisbelow": True,
}
_MAX_POINTS = 1200
_MAX_BARS = 10
_MARKS = ("o-", "s--", "^:", "D-.")


def _svg(title: str, height: float, draw: Callable[[Any], None]) -> str:
    import matplotlib.style
    from matplotlib.figure import Figure

    text = io.StringIO()
    with matplotlib.style.context(["default", _STYLE | {"svg.hashsalt": title}]), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of glyphs that its fonts lack; the browser draws the text
        figure = Figure(figsize=(5.2, height), layout="constrained")
        draw(figure.subplots())
        figure.savefig(
            text, format="svg", transparent=True, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
        )
    svg = text.getvalue()
    svg = re.sub(r"<style.*?</style>| xmlns(:xlink)?=\"[^\"]*\"", "", svg[svg.index("<svg") :], flags=re.DOTALL)
    svg = re.sub(r'(<g) id="[^"]*"', r"\1", svg)
    return re.sub(r"(fill|stroke): (#0[1-4]0[1-4]0[1-4])", lambda m: f"{m[1]}: var(--{_VARIABLES[m[2]]})", svg)


def _thinned(values: Sequence[float]) -> list[int]:
    """Positions that keep the least and the most of each stretch, so that no spike is lost."""
    step = -(-2 * len(values) // _MAX_POINTS)
    spans = (range(start, min(start + step, len(values))) for start in range(0, len(values), step or 1))
    return sorted({pick(span, key=values.__getitem__) for span in spans for pick in (min, max)})


def runs(results: Mapping[str, Measurement]) -> str | None:
    """Every run in order, for the results that have samples."""
    results = {name: found for name, found in results.items() if found.samples_ms}

    def draw(axes: Any) -> None:
        for (name, found), colour in zip(results.items(), (_FIRST, _SECOND), strict=False):
            warmup, samples = found.warmup_ms[: found.leading_warmups], found.samples_ms
            kept, marks = _thinned(samples), _thinned(warmup)
            size = 3 if len(kept) > 60 else 6
            axes.plot(
                [len(warmup) + i + 1 for i in kept], [samples[i] for i in kept], ".", ms=size, color=colour, label=name
            )
            if warmup:
                label = "warm-up" if found is list(results.values())[-1] else None
                axes.plot([i + 1 for i in marks], [warmup[i] for i in marks], "x", ms=5, color=_INK, label=label)
            if found.latency_ms:
                axes.axhline(found.latency_ms, color=colour, lw=1, ls="--")
        axes.set(xlabel="run (dashed: steady state)", ylabel="ms", ylim=(0, 1.08 * axes.get_ylim()[1]))
        axes.locator_params(axis="x", integer=True, nbins=6)
        axes.grid(axis="y")
        axes.figure.legend(loc="outside upper right", ncols=3, markerscale=1.6)

    return _svg("runs", 3.0, draw) if results else None


def speed(points: Sequence[tuple[int, float]]) -> str | None:
    """A language model's speed of decoding, against the tokens in its cache."""

    def draw(axes: Any) -> None:
        axes.plot(*zip(*points, strict=True), "o-", color=_FIRST)
        axes.set(xlabel="tokens in the cache", ylabel="tokens/s", xlim=(0, None), ylim=(0, 1.1 * axes.get_ylim()[1]))
        axes.grid(axis="y")

    return _svg("speed", 3.0, draw) if points else None


def over_time(seconds: Sequence[float], values: Sequence[float], unit: str) -> str:
    def draw(axes: Any) -> None:
        axes.plot(seconds, values, color=_FIRST)
        axes.set(xlabel="seconds of running", ylabel=unit, xlim=(0, None), ylim=(0, 1.1 * max(values)))
        axes.grid(axis="y")

    return _svg(f"over time in {unit}", 2.2, draw)


def curves(series: Mapping[str, Sequence[tuple[float, float]]], across: str) -> str:
    """Latency against a size or a count, with a line for each label."""

    def draw(axes: Any) -> None:
        for (label, points), (marks, colour) in zip(series.items(), cycle(product(_MARKS, (_FIRST, _SECOND)))):
            axes.plot(*zip(*sorted(points), strict=True), marks, color=colour, label=printable(f" {label[-40:]}"))
        axes.set(xlabel=printable(across[:40]), ylabel="ms", xlim=(0, None), ylim=(0, 1.1 * axes.get_ylim()[1]))
        axes.locator_params(axis="x", integer=True)
        axes.grid(axis="y")
        if 1 < len(series) <= 2 * len(_MARKS):
            axes.legend()

    return _svg("curves", 3.4, draw)


def trade_off(points: Sequence[TradeOff], cost: Callable[[TradeOff], float | None], unit: str) -> str | None:
    """Each form's agreement and its interval, against what it costs. They are numbered as in the table."""
    shown = [(i, x, each.agreement, each) for i, each in enumerate(points) if (x := cost(each)) and each.agreement]

    def draw(axes: Any) -> None:
        for number, x, agreed, point in shown:
            reach = [[100 * abs(agreed - (end or agreed))] for end in (point.agreement_low, point.agreement_high)]
            marker, colour = ("D", _SECOND) if point.chosen else ("o", _FIRST)
            axes.errorbar(x, 100 * agreed, reach, marker=marker, color=colour, lw=1, capsize=2)
            label = f"{number}{' (written)' * point.chosen}" if number else "float"
            axes.annotate(label, (x, 100 * agreed), xytext=(6, 3), textcoords="offset points")
        axes.set(xlabel=unit, ylabel="agreement, %", xlim=(0, 1.15 * max(x for _, x, _, _ in shown)))
        axes.grid()

    return _svg(f"trade-off in {unit}", 3.2, draw) if len(shown) > 1 else None


def op_types(series: Mapping[str, Mapping[str, float]]) -> str | None:
    """Milliseconds by op type, for one result or two."""
    every = {op: max(each.get(op, 0.0) for each in series.values()) for times in series.values() for op in times}
    ops = sorted(every, key=lambda op: -every[op])
    shown, rest = ops[:_MAX_BARS], ops[_MAX_BARS:]
    labels = [printable(op if len(op) <= 24 else f"{op[:13]}…{op[-10:]}") for op in shown] + (
        [f"{len(rest)} more"] if rest else []
    )

    def draw(axes: Any) -> None:
        thickness = 0.8 / len(series)
        for index, ((name, times), colour) in enumerate(zip(series.items(), (_FIRST, _SECOND), strict=False)):
            values = [times.get(op, 0.0) for op in shown] + ([sum(times.get(op, 0.0) for op in rest)] if rest else [])
            places = [row + (index + 0.5) * thickness - 0.4 for row in range(len(values))]
            bars = axes.barh(places, values, thickness, color=colour, label=name)
            axes.bar_label(bars, [f"{value:.3g}" for value in values], padding=3, fontsize=9)
        axes.set_yticks(range(len(labels)), labels, fontsize=10)
        axes.set(xlabel="ms", xlim=(0, 1.17 * axes.get_xlim()[1]), ylim=(len(labels) - 0.4, -0.6))
        if len(series) > 1:
            axes.figure.legend(loc="outside upper right", ncols=2)

    return _svg("types", 0.9 + len(labels) * (0.14 + 0.14 * len(series)), draw) if any(every.values()) else None


def scatter(points: Sequence[tuple[float, float]], across: str, up: str, factor: float | None = None) -> str | None:
    """One figure against another, with the band of ±10% around equality and, dashed, a common `factor`."""
    points = [point for point in points if min(point) > 0]
    points = points[:: len(points) // (2 * _MAX_POINTS) + 1]

    def draw(axes: Any) -> None:
        from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

        ends = [min(map(min, points)) / 1.4, max(map(max, points)) * 1.4]
        axes.fill_between(
            ends, [0.9 * end for end in ends], [1.1 * end for end in ends], color=_FIRST, alpha=0.22, lw=0, label="±10%"
        )
        if factor:
            axes.plot(ends, [factor * end for end in ends], "--", color=_SECOND, lw=1, label=f"{factor:.2f} times")
        axes.plot(*zip(*points, strict=True), "o", ms=2 if len(points) > 200 else 5, color=_FIRST)
        axes.set(xscale="log", yscale="log", xlim=ends, ylim=ends, xlabel=f"{across}, ms", ylabel=f"{up}, ms")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(LogLocator(subs=(1,) if ends[1] > 300 * ends[0] else (1, 2, 5)))
            axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
            axis.set_minor_formatter(NullFormatter())
        axes.grid()
        axes.legend(loc="lower right")

    return _svg("scatter", 4.0, draw) if points else None
