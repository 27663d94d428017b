"""Why two results for a model differ."""

import math
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

from msgspec.structs import replace

from edgemeter.diagnosis import setups, single
from edgemeter.diagnosis.commands import advice, again, inspecting, predictor_of
from edgemeter.diagnosis.layers import Result, layers_of, paired_layers, paired_types
from edgemeter.diagnosis.noise import drift, like_with_like, noise
from edgemeter.predictor.prediction import Prediction
from edgemeter.records.durations import ms
from edgemeter.records.errors import some
from edgemeter.records.results.explanation import Explanation, Finding, Pair, Side, ranked
from edgemeter.records.results.measurement import CONTENDED, Measurement, in_words

_MATTERS = 0.2  # share of the gap


def side_of(source: str, result: Result, figure: tuple[float | None, str | None]) -> Side:
    return Side(
        source, "prediction" if isinstance(result, Prediction) else "measurement", result.model, *figure, result.setup
    )


def model_key(name: str) -> str:
    """One key for a model's id and its files in any folder and format."""
    path = PurePosixPath(name.replace("\\", "/"))
    return path.stem if path.suffix[1:].isalpha() or path.suffix in (".pt2", ".h5") else path.name


def explain_pair(sources: Sequence[str], a: Result, b: Result, denormals: Sequence[list[str] | None]) -> Explanation:
    """`denormals` names each side's denormal weights, where its model is at hand."""
    figures = like_with_like(a, b)
    types = paired_types(layers_of(a), layers_of(b)) if layers_of(a) and layers_of(b) else []
    layers = paired_layers(layers_of(a), layers_of(b)) if types else []
    changed = list(setups.differences(a.setup, b.setup))
    first, second = (
        figure or sum(layer.latency_ms for layer in layers_of(r))
        for (figure, _), r in zip(figures, (a, b), strict=True)
    )
    ratio, gap, band = second / first, second - first, noise(a, b, same_setup=not changed)
    real = abs(math.log(ratio)) > band

    findings = list(_disturbances(a, b, gap if real else None))
    for label, result in (("A", a), ("B", b)):
        findings += (replace(each, evidence=f"in {label}, {each.evidence}") for each in single.unsupported(result))
    if real:
        findings += _causes(a, b, gap, changed, list(_models(a, b, sources, denormals)), explained=bool(findings))
        findings += _carriers(types, layers, ratio)
    else:
        moved = drift(a, b) if not changed else None
        evidence = f"B is {ratio - 1:+.1%} from A, and results like these can differ by {math.expm1(band):.0%}"
        evidence += f"; the machine's own speed changed by {moved - 1:+.1%}" if moved and abs(moved - 1) > 0.02 else ""
        evidence += f". No effect shows from {some([each.text for each in changed])}" if changed else ""
        step = advice("To resolve a smaller gap, measure for longer", again(b, duration="30s"))
        findings.append(Finding("noise", evidence, step, "shown", gap, None if findings else 1.0))
    warnings = []
    if figures[0][1] != figures[1][1] and all(isinstance(each, Measurement) and each.statistic for each in (a, b)):
        warnings.append(f"A's figure is {in_words(figures[0][1])}, and B's is {in_words(figures[1][1])}")
    if None in (figures[0][0], figures[1][0]):
        warnings.append("a side has no total, so the sum of its layers was compared")
    return Explanation(
        ratio=ratio,
        findings=ranked(findings),
        a=side_of(sources[0], a, figures[0]),
        b=side_of(sources[1], b, figures[1]),
        noise=math.expm1(band),
        differences=tuple(each.text for each in changed),
        unknown={"a": setups.unknown_fields(a), "b": setups.unknown_fields(b)},
        op_types=tuple(types),
        layers=tuple(layers),
        warnings=tuple(warnings),
    )


def _disturbances(a: Result, b: Result, gap: float | None) -> Iterator[Finding]:
    """What one side suffered and the other did not. These show in the mean even where the steady figures agree."""
    for label, own, other, sign in (("A", a, b, -1), ("B", b, a, 1)):
        if not isinstance(own, Measurement):
            continue
        theirs = other if isinstance(other, Measurement) else None
        found: list[Finding] = []
        if (own.waiting_share or 0) - ((theirs and theirs.waiting_share) or 0) >= CONTENDED:
            found += single.contention(own)
        if own.throttled and not (theirs and theirs.throttled):
            found += single.throttling(own)
        if gap and gap * sign > 0:  # this is the slower side
            extra = (single.fallback_ms(own) or 0) - ((theirs and single.fallback_ms(theirs)) or 0)
            if own.delegation != (theirs and theirs.delegation) and (not own.layers or extra > _MATTERS * abs(gap)):
                same_delegate = own.setup.delegate == other.setup.delegate
                found += (replace(each, ms=extra or None) for each in single.fallback(own) if same_delegate)
            if not own.burst_lengths:  # a tool's mean has its disturbances in it
                causes = ("unstable", "warmup") if own.runs == 1 or not own.samples_ms else ()
                found += (each for each in single.findings_in(own) if each.cause in causes)
        for each in found:
            time = each.ms if each.ms is None or not gap or each.cause == "contention" else min(each.ms, abs(gap))
            share = min(time / abs(gap), 1.0) if time and gap else None
            yield replace(each, evidence=f"in {label}, {each.evidence}", ms=time, share=share)


def _models(a: Result, b: Result, sources: Sequence[str], denormals: Sequence[list[str] | None]) -> Iterator[Finding]:
    inspect = inspecting(a, b)
    shapes = [[str(list(shape)) for shape in (getattr(each, "input_shapes", None) or {}).values()] for each in (a, b)]
    signatures = [getattr(each, "signature", None) for each in (a, b)]
    tokens = [
        f"{each.prompt_tokens} of prompt and {each.new_tokens} new"
        + (f", after {cached} in the cache" if (cached := getattr(each, "cached_tokens", 0)) else "")
        for each in (a, b)
        if each.new_tokens is not None
    ]
    if len(set(tokens)) > 1:
        step = "Give both one --prompt-tokens and one --new-tokens"
        yield Finding("model", f"the tokens are {tokens[0]} in A, and {tokens[1]} in B", step)
    elif all(signatures) and signatures[0] != signatures[1]:
        yield Finding(
            "model", f"the signature is {signatures[0]} in A and {signatures[1]} in B", "Give both one --signature"
        )
    elif all(shapes) and shapes[0] != shapes[1]:
        evidence = f"the inputs are {some(shapes[0])} in A and {some(shapes[1])} in B"
        yield Finding("model", evidence, "Give both one --input-shape")
    elif isinstance(a, Measurement) and isinstance(b, Measurement) and a.sha256 and b.sha256:
        if a.sha256 == b.sha256:
            if a.pace_ms != b.pace_ms:
                evidence = f"runs were {ms(a.pace_ms)} apart in A and {ms(b.pace_ms)} in B; idle cores slow down"
                yield Finding("frequency", evidence, advice("Pace both alike", again(b, pace_ms=f"{a.pace_ms or 0:g}")))
        elif (a.macs, a.parameters) != (b.macs, b.parameters) or a.macs is None:
            sizes = [f"{each.macs:,}" if each.macs is not None else "an unknown number of" for each in (a, b)]
            yield Finding(
                "model",
                f"the models differ: {sizes[0]} multiply-adds in A, {sizes[1]} in B",
                f"Compare them: {inspect}",
            )
        elif abs(math.log((b.model_bytes or 1) / (a.model_bytes or 1))) > 0.1:
            evidence = (
                f"one network is stored in {a.model_bytes:,} bytes in A and {b.model_bytes:,} in B, so in other types"
            )
            yield Finding("model", evidence, f"Compare their types and ops: {inspect}")
        elif any(denormals) and not all(denormals):
            label, names = ("A", denormals[0]) if denormals[0] else ("B", denormals[1])
            evidence = f"the same structure with other weights, and {label}'s are denormal in {some(names or [], 3)}"
            yield Finding("model", evidence, f"Flush weights under 1e-38 to zero; {inspect} names them")
        else:
            evidence = (
                "the same structure with other weights; denormal weights or activations can slow a CPU severalfold"
            )
            yield Finding("model", evidence, f"Look for denormals: {inspect}", "suspected")
    elif model_key(a.model) != model_key(b.model) and a.model != sources[0] and b.model != sources[1]:
        yield Finding(
            "model",
            f"these seem to be different models: {a.model} and {b.model}",
            f"Compare them: {inspect}",
            "suspected",
        )


def _causes(
    a: Result, b: Result, gap: float, changed: list[setups.Difference], models: list[Finding], *, explained: bool
) -> list[Finding]:
    """One known difference gets the whole gap. Among several, only an experiment can share it out."""
    alone = len(models) + len(changed) == 1 and not explained
    controlled = alone and setups.is_ours(a) and setups.is_ours(b)
    found = list(models)
    for cause, text in changed:
        step = "Adapt a predictor to it: `edgemeter calibrate --predictor PREDICTOR TABLE -o FILE`"
        if cause == "settings":
            step = "Run both with the same settings"
        elif cause in setups.OPTIONS:
            command = setups.matching(cause, a, b)
            can_prove = command and again(a) and again(b) and not controlled
            step = "Prove it with `edgemeter explain A B --device DEVICE`, or match" if can_prove else "Match"
            step = advice(f"{step} the two", command)
        found.append(Finding(cause, text, step, "shown" if controlled else "suspected"))
    if alone:
        found = [replace(found[0], ms=gap, share=1.0)]
    if isinstance(a, Prediction) or isinstance(b, Prediction):  # what a predictor assumes is no fact about the run
        found = [replace(each, ms=None, share=None) for each in found]
    elif found or explained:
        return found
    named = {each.cause for each in found}
    unknown = [
        Finding(cause, text, advice("Measure it with that recorded", setups.trying(cause, b)), "suspected")
        for cause, text in setups.suspects(a, b)
        if cause not in named
    ]
    narrow = [each for each in unknown if each.cause == "abi" and "arm32" in (a.setup.abi, b.setup.abi)]
    found = narrow + found + [each for each in unknown if each not in narrow]
    if prediction := next((each for each in (a, b) if isinstance(each, Prediction)), None):
        evidence = (
            f"the predictor itself may be off: its interval was {ms(prediction.low_ms)} to {ms(prediction.high_ms)}"
        )
        step = f"Adapt it: `edgemeter calibrate --predictor {predictor_of(prediction)} MEASUREMENTS -o FILE`"
        return [*found, Finding("model", evidence, step, "suspected")]
    evidence = "the model and the setup are the same, so something else changed, such as other work on the machine"
    return found or [Finding("contention", evidence, advice("Measure both in turn", again(b)), "suspected", gap, 1.0)]


def _carriers(types: list[Pair], layers: list[Pair], ratio: float) -> Iterator[Finding]:
    """Where the gap lies, when it is not spread as the time is."""
    total, gap = sum(pair.a_ms or 0 for pair in types), sum(pair.gap_ms for pair in types)
    for pairs, what in ((layers[:1], "layer"), (types[:1], "op type")):
        for pair in pairs if gap * (ratio - 1) > 0 else ():
            share, before = pair.gap_ms / gap, (pair.a_ms or 0) / (total or 1)
            if share >= 0.5 and share >= 2 * before:
                evidence = (
                    f"the {what} {pair.name} carries {share:.0%} of the gap between the profiles, "
                    f"{ms(pair.a_ms)} in A and {ms(pair.b_ms)} in B, though it is {before:.0%} of A"
                )
                yield Finding("hotspot", evidence, "See every layer: `edgemeter report A B --format html -o gap.html`")
                return
