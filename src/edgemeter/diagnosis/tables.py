"""Why two tables of models differ: by one factor, or by a gap that follows the models."""

import math
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from statistics import correlation, median

from edgemeter.diagnosis import setups
from edgemeter.diagnosis.commands import file_or, predictor_of
from edgemeter.diagnosis.layers import Result
from edgemeter.diagnosis.pair import model_key
from edgemeter.predictor.prediction import Prediction
from edgemeter.records.errors import EdgemeterError, some
from edgemeter.records.results.explanation import Explanation, Finding, Pair, Side, ranked
from edgemeter.records.results.measurement import Measurement

OpShares = Callable[[Sequence[str]], Mapping[str, Mapping[str, float]]]  # each readable model's share of time by op

_CLOSE = 0.1
_NOISE = math.log(1.05)
_MOSTLY = 0.8
_FOLLOWS = 0.7  # correlation


def explain_tables(
    sources: Sequence[str], a: Sequence[Result], b: Sequence[Result], op_shares: OpShares
) -> Explanation:
    first, second = _times(a), _times(b)
    models = [Pair(name, time, second[key][1]) for key, (name, time) in first.items() if key in second]
    if not models:
        cause = f"it has no model in common with {sources[1]}"
        raise EdgemeterError(sources[0], cause, "Give both the same ids or file names")
    logs = [math.log((pair.b_ms or 1) / (pair.a_ms or 1)) for pair in models]
    middle = median(logs)
    ratio = math.exp(middle)
    apart = sorted(
        ((abs(math.expm1(log - middle)), pair) for log, pair in zip(logs, models, strict=True)),
        key=lambda each: -each[0],
    )
    odd = [pair for distance, pair in apart if distance > _CLOSE]
    even = len(odd) <= (1 - _MOSTLY) * len(models)
    common = sum((pair.a_ms or 0) * (ratio - 1) for pair in models) / len(models)
    own = sum(abs((pair.b_ms or 0) - ratio * (pair.a_ms or 0)) for pair in models) / len(models)
    extremes = f"from {math.exp(min(logs)):.2f} to {math.exp(max(logs)):.2f}"
    spread = f"{len(models) - len(odd)} of {len(models)} are within 10% of that, {extremes}"

    changed, findings = list(setups.differences(a[0].setup, b[0].setup)), []
    calibrate = _calibrating(sources, a[0], b[0])
    if even and abs(middle) > _NOISE:
        advice = "Look at the binary's ABI, the clock and the core with `edgemeter devices DEVICE`. "
        advice += f"To adapt a predictor: {calibrate}"
        evidence = f"B is {ratio:.2f} times A at the median, and {spread}"
        findings.append(
            Finding("constant_factor", evidence, advice, "shown", common, abs(common) / (abs(common) + own))
        )
        causes = {cause: text for cause, text in (*setups.suspects(a[0], b[0]), *changed) if cause in setups.OPTIONS}
        findings += (
            Finding(
                cause,
                text,
                "Check it with `edgemeter measure MODEL --device DEVICE --{} {}`".format(*setups.OPTIONS[cause]),
                "suspected",
            )
            for cause, text in causes.items()
            if cause in ("abi", "frequency", "affinity") or (cause, text) in changed
        )
    elif not odd:
        findings.append(
            Finding(
                "noise",
                f"B is {ratio:.3f} times A at the median, and {spread}",
                "Nothing to mend",
                "shown",
                common,
                1.0,
            )
        )
    if odd:
        names = some([f"{pair.name} ({(pair.b_ms or 0) / (pair.a_ms or 1):.2f})" for pair in odd])
        evidence = f"the gap follows the model: the median ratio is {ratio:.2f}, but not for {names}"
        advice = f"Profile the first: `edgemeter measure {file_or(odd[0].name)} --profile`. "
        advice += f"Or fit more than a factor: {calibrate}"
        findings.append(Finding("model", evidence, advice, "shown", own, own / (abs(common) + own)))
        findings += _by_op_type(models, logs, op_shares([pair.name for pair in models]))
        findings += (Finding(cause, text, "Measure both alike", "suspected") for cause, text in changed if not even)
    alone = [
        name
        for own_side, other in ((first, second), (second, first))
        for key, (name, _) in own_side.items()
        if key not in other
    ]
    return Explanation(
        ratio=ratio,
        findings=ranked(findings),
        a=Side(sources[0], "table", None, None, None, a[0].setup),
        b=Side(sources[1], "table", None, None, None, b[0].setup),
        noise=math.expm1(_NOISE),
        differences=tuple(each.text for each in changed),
        unknown={"a": setups.unknown_fields(a[0]), "b": setups.unknown_fields(b[0])},
        models=tuple(pair for _, pair in apart),
        warnings=(
            *([f"only one side has {some(alone)}"] if alone else []),
            *_mixed(sources[0], a),
            *_mixed(sources[1], b),
        ),
    )


def _calibrating(sources: Sequence[str], a: Result, b: Result) -> str:
    """The command that adapts a predictor to the side that was measured."""
    predicted, measured, source = (a, b, sources[1]) if isinstance(a, Prediction) else (b, a, sources[0])
    is_table = isinstance(measured, Measurement) and not measured.tool  # `calibrate` reads no logs
    ids = "" if not is_table or os.path.exists(measured.model) else " --models MODELS"
    table = file_or(source, "TABLE") if is_table else "TABLE"
    return f"`edgemeter calibrate --predictor {predictor_of(predicted)} {table}{ids} -o mine.predictor`"


def _mixed(source: str, results: Sequence[Result]) -> list[str]:
    """A warning if a model's repeats were not taken alike."""
    conditions: dict[str, set[str]] = {}
    for result in results:
        stated = (result.setup, getattr(result, "input_shapes", None), getattr(result, "signature", None))
        conditions.setdefault(result.model, set()).add(" ".join(map(str, stated)))
    mixed = [name for name, found in conditions.items() if len(found) > 1]
    return [f"{source} has {some(mixed)} at several setups or shapes, and the median was used"] if mixed else []


def _times(results: Sequence[Result]) -> dict[str, tuple[str, float]]:
    """Repeats of a model give their median. Files of one name in several folders keep their paths apart."""
    times: dict[str, list[float]] = {}
    for result in results:
        if result.latency_ms:
            times.setdefault(result.model, []).append(result.latency_ms)
    keys = [model_key(name) for name in times]
    counts = Counter(keys)
    return {
        key if counts[key] == 1 else name: (name, median(times[name])) for key, name in zip(keys, times, strict=True)
    }


def _by_op_type(models: list[Pair], logs: list[float], shares: Mapping[str, Mapping[str, float]]) -> list[Finding]:
    known = [(shares[pair.name], log) for pair, log in zip(models, logs, strict=True) if pair.name in shares]
    gaps, links = [log for _, log in known], []
    for op in sorted({op for share, _ in known for op in share}) if len(known) >= 5 and len(set(gaps)) > 1 else ():
        amounts = [share.get(op, 0.0) for share, _ in known]
        if max(amounts) - min(amounts) >= 0.1:
            links.append((correlation(amounts, gaps), op))
    links = [link for link in links if abs(link[0]) >= _FOLLOWS]
    if not links:
        return []
    said = [
        f"{'rises' if r > 0 else 'falls'} with the share of {op} (correlation {r:+.2f})"
        for r, op in sorted(links, reverse=True)
    ]
    evidence = f"over {len(known)} models, the ratio {' and '.join(said)}"
    return [
        Finding(
            "hotspot",
            evidence,
            "Compare one model's layers on both sides, with `edgemeter measure MODEL --profile`",
            "suspected",
        )
    ]
