"""Why two predictions differ. They hold no noise: a gap comes from the models, or from the predictors."""

from collections.abc import Sequence

from msgspec.structs import replace

from edgemeter.diagnosis import setups, single
from edgemeter.diagnosis.changes import changes_in, paired
from edgemeter.diagnosis.layers import layers_of, paired_types
from edgemeter.diagnosis.pair import model_key, side_of
from edgemeter.predictor.prediction import Prediction
from edgemeter.records.durations import ms
from edgemeter.records.results.explanation import Explanation, Finding, Pair, ranked

_MAX_CHANGES = 5


def explain_predictions(sources: Sequence[str], a: Prediction, b: Prediction) -> Explanation:
    matches, gap = paired(a.kernels, b.kernels), b.latency_ms - a.latency_ms
    changed, is_one_predictor = (
        list(setups.differences(a.setup, b.setup)),
        (a.predictor, a.setup) == (b.predictor, b.setup),
    )
    if not is_one_predictor:  # its kernels' times differ whatever the models are
        matches = [
            m._replace(new=replace(m.new, latency_ms=m.base.latency_ms)) if m.base and m.new else m for m in matches
        ]
    findings = []
    for change in (
        changes_in(matches)[:_MAX_CHANGES] if is_one_predictor or model_key(a.model) != model_key(b.model) else ()
    ):
        own = change.new_ms - change.base_ms
        evidence = f"{change.name} is {change.kind} in B: {ms(change.base_ms)} in A and {ms(change.new_ms)} in B"
        step = "See every change: `edgemeter compare BASE NEW --predictor PREDICTOR`"
        findings.append(Finding("model", evidence, step, "shown", own, min(abs(own / gap), 1.0) if gap else None))
    step = "To compare the models alone, predict both with one predictor"
    findings += [Finding(cause, text, step) for cause, text in changed]
    if not findings:
        evidence = f"A was predicted by {a.predictor}, and B by {b.predictor}" if gap else "they are the same"
        findings.append(Finding("model", evidence, step if gap else "Nothing needs to be done", "shown", gap, 1.0))
    for label, result in (("A", a), ("B", b)):
        findings += (replace(each, evidence=f"in {label}, {each.evidence}") for each in single.unsupported(result))
    layers = [
        Pair(
            each.kernel.module or each.kernel.name,
            each.base.latency_ms if each.base else None,
            each.new.latency_ms if each.new else None,
            each.kernel.op,
        )
        for each in paired(a.kernels, b.kernels)
    ]
    return Explanation(
        ratio=b.latency_ms / a.latency_ms,
        findings=ranked(findings),
        a=side_of(sources[0], a, (a.latency_ms, "prediction")),
        b=side_of(sources[1], b, (b.latency_ms, "prediction")),
        noise=0.0,
        differences=tuple(each.text for each in changed),
        op_types=tuple(paired_types(layers_of(a), layers_of(b))),
        layers=tuple(sorted(layers, key=lambda pair: -abs(pair.gap_ms))),
    )
