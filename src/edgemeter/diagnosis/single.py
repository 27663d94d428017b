"""What one result says about itself."""

from collections.abc import Iterator
from shlex import quote
from statistics import fmean, median, pstdev

from edgemeter.diagnosis.commands import advice, again, file_or, predictor_of
from edgemeter.diagnosis.layers import Result, by_type, is_heavy, label, layers_of, op_type
from edgemeter.records.durations import ms
from edgemeter.records.errors import some
from edgemeter.records.results.explanation import Certainty, Finding
from edgemeter.records.results.measurement import CONTENDED, Layer, Measurement

_UNSTABLE = 0.1  # deviation over mean
_SLOWDOWN = 1.1
_LIGHT_LAYERS, _LIGHT_TYPE, _ONE_LAYER = 0.05, 0.2, 0.25  # shares that make a hot spot
_ENOUGH_LAYERS = 8


def findings_in(result: Result) -> list[Finding]:
    found = list(_hot_spots(result))
    if isinstance(result, Measurement):
        checks = (_warmup, contention, throttling, _unstable, fallback)
        return [finding for check in checks for finding in check(result)] + found
    return [*unsupported(result), *found]


def unsupported(result: Result) -> Iterator[Finding]:
    if not isinstance(result, Measurement) and result.unsupported:
        evidence = f"the prediction is a lower bound, with no estimate for {some(list(result.unsupported))}"
        option = quote(f"{result.unsupported[0]}=MS")
        command = f"`edgemeter predict {file_or(result.model)} --predictor {predictor_of(result)} --op-cost {option}`"
        yield Finding("unsupported", evidence, f"Count it with {command}")


def _warmup(found: Measurement) -> Iterator[Finding]:
    counted = found.warmup_ms and found.runs == len(found.warmup_ms) + len(found.samples_ms)
    if (
        counted
        and found.mean_ms
        and found.latency_ms
        and (excess := found.mean_ms - fmean(found.samples_ms)) > 0.03 * found.mean_ms
    ):
        evidence = (
            f"the first run took {ms(found.first_run_ms)}, which lifts the mean of all {found.runs} to "
            f"{ms(found.mean_ms)}; the steady state is {ms(found.latency_ms)}"
        )
        step = advice("Quote the steady state, and take more runs", again(found))
        yield Finding("warmup", evidence, step, "shown", excess, excess / found.mean_ms)
    elif found.runs == 1 and found.first_run_ms == found.latency_ms:
        evidence = (
            f"its only run, {ms(found.latency_ms)}, is the first, which also fills caches and may compile kernels"
        )
        yield Finding("warmup", evidence, advice("Take more runs", again(found)), "suspected")


def contention(found: Measurement) -> Iterator[Finding]:
    if found.waiting_share and found.waiting_share >= CONTENDED and found.mean_ms:
        evidence = (
            f"for {found.waiting_share:.0%} of the time the runtime was waiting for a core that something else held; "
            f"the mean run took {ms(found.mean_ms)}"
        )
        step = advice("Stop the other work, or use a free core", again(found, cpus="N"))
        yield Finding("contention", evidence, step, "shown", found.waiting_share * found.mean_ms, found.waiting_share)


def throttling(found: Measurement) -> Iterator[Finding]:
    """Heat raises even the fastest runs, and does not let go."""
    third = len(found.samples_ms) // 3
    early, late = found.samples_ms[:third], found.samples_ms[-third:]
    rise = median(late) - median(early) if third >= 5 and min(late) > _SLOWDOWN * median(early) else None
    if not (found.throttled or rise):
        return
    facts = [f"the device was throttling: {found.throttling}"] if found.throttling else []
    facts += [f"runs slowed from {ms(median(early))} to {ms(median(late))}, and stayed so"] if rise else []
    if found.setup.temperature_c and found.temperature_c:
        facts.append(f"it went from {found.setup.temperature_c:.0f} to {found.temperature_c:.0f} °C")
    step = advice("Let it cool, and pin a clock that it can hold", again(found, frequency="F"))
    evidence = "; ".join(facts) or "the device was throttling"
    yield Finding(
        "throttling", evidence, step, "shown" if found.throttled else "suspected", rise, rise and rise / median(late)
    )


def _unstable(found: Measurement) -> Iterator[Finding]:
    mean, deviation, least, most = found.mean_ms, found.std_ms, found.min_ms, found.max_ms
    if samples := found.samples_ms:
        mean, deviation, least, most = fmean(samples), pstdev(samples), min(samples), max(samples)
    if not mean or (found.waiting_share or 0) >= CONTENDED or not (found.noisy or (deviation or 0) >= _UNSTABLE * mean):
        return
    evidence = f"runs took {ms(least)} to {ms(most)}, with a mean of {ms(mean)} and a deviation of {ms(deviation)}"
    excess = least and mean - min(least if not samples else found.latency_ms or least, mean)
    command = again(found, cpus="big", frequency="max") or again(found, cpus="big")
    step = advice("Stop other work, and pin the cores, and the clock where that can be set", command)
    yield Finding("unstable", evidence, step, "shown", excess, excess and excess / mean)


def fallback_ms(found: Measurement) -> float | None:
    left = found.delegation.fallback if found.delegation else {}
    times = [layer.latency_ms for layer in found.layers if layer.op in left]
    return sum(times) if times else None


def fallback(found: Measurement) -> Iterator[Finding]:
    if not (coverage := found.delegation):
        return
    if coverage.delegated_ops == 0:
        step = advice("Try another delegate", again(found, delegate="NAME"))
        yield Finding(
            "fallback", "the delegate took no op, so all ran without it", step, "shown", found.latency_ms, 1.0
        )
        return
    if not (coverage.fallback or coverage.fallback_ops or (coverage.partitions or 0) > 1):
        return
    count, cost = coverage.fallback_ops, fallback_ms(found)
    share = cost and cost / sum(layer.latency_ms for layer in found.layers)
    times = by_type([layer for layer in found.layers if layer.op in coverage.fallback])
    names = [f"{op} {ms(time)}" for op, time in times.items()] or list(coverage.fallback)
    evidence = f"{count or 'some'} op{'s' if count != 1 else ''} ran outside the {found.setup.delegate or ''} delegate"
    evidence += f" ({some(names)})" if names else ""
    evidence += f", and {coverage.delegated_ops} inside" if coverage.delegated_ops else ""
    evidence += f", in {coverage.partitions} partitions" if (coverage.partitions or 0) > 1 else ""
    evidence += f"; they take {share:.0%} of the profile" if share else ""
    step = "Replace those ops with ones that the delegate has"
    step += ", then profile it again" if cost else ". To see what they cost, profile it"
    yield Finding(
        "fallback",
        " ".join(evidence.split()),
        advice(step, again(found, profile=True)),
        "shown",
        cost,
        share,
    )


def _hot_spots(result: Result) -> Iterator[Finding]:
    layers = [layer for layer in layers_of(result) if not (layer.op or "").startswith("(")]
    total, heavy = sum(layer.latency_ms for layer in layers), [layer for layer in layers if is_heavy(layer)]
    if not total or not heavy:
        return

    def spot(members: list[Layer], what: str, remedy: str) -> Finding:
        time = sum(layer.latency_ms for layer in members)
        names = some([f"{label(each)} ({ms(each.latency_ms)})" for each in members], 2)
        evidence = f"{ms(time)}, {time / total:.0%} of the total, goes to {what}: {names}"
        certainty: Certainty = "shown" if isinstance(result, Measurement) else "suspected"
        return Finding(
            "hotspot",
            evidence,
            advice(f"{remedy}, then profile it again", again(result, profile=True)),
            certainty,
            time,
            time / total,
        )

    top, first_heavy = max(heavy, key=lambda layer: layer.latency_ms), layers.index(heavy[0])
    light = sorted((layer for layer in layers if not is_heavy(layer)), key=lambda layer: -layer.latency_ms)
    early = [layer for layer in layers[:first_heavy] if layer.latency_ms > top.latency_ms]
    if sum(layer.latency_ms for layer in early) >= _LIGHT_LAYERS * total:
        light = [layer for layer in light if layer not in early]
        what = "preprocessing that outweighs any convolution"
        yield spot(early, what, "Fold it into the first convolution, or feed the model normalized input")
    for kind, time in by_type(light).items():
        members = [layer for layer in light if op_type(layer) == kind]
        outweighs = members[0].latency_ms > top.latency_ms
        if time >= (_LIGHT_LAYERS if outweighs else _LIGHT_TYPE) * total:
            what = f"{len(members)} {kind.rstrip('?')} layer{'s' if len(members) > 1 else ''}"
            yield spot(
                members,
                what + (", the largest of which outweighs any convolution" if outweighs and len(members) > 1 else ""),
                "Look for a cheaper op",
            )
    if len(heavy) >= _ENOUGH_LAYERS and top.latency_ms >= _ONE_LAYER * total:
        yield spot([top], "one layer", "Make that layer smaller")
