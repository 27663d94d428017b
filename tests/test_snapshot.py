"""The shipped predictors' answers change only on purpose."""

import json

import pinned
import pytest

from edgemeter.lowering.rows import SIZE_FIELDS
from edgemeter.predicting.predictor import stored_of
from edgemeter.predictor import features


def test_the_shipped_predictors_give_the_pinned_answers():
    now, before = pinned.answers(), json.loads(pinned.ANSWERS.read_text())
    assert now.keys() == before.keys()
    for name, own in now.items():
        assert own == {model: pytest.approx(ms, rel=2e-4) for model, ms in before[name].items()}, name


def test_a_change_to_any_feature_that_they_use_would_show(monkeypatch):
    users = {}
    for predictor in pinned.shipped():
        used = {name for kind in stored_of(predictor).kinds.values() for name in kind.coefficients}
        for name in used - set(SIZE_FIELDS):
            users.setdefault(name, []).append(predictor)
    by_kind, before = {kind: pinned.cases(kind) for kind in (False, True)}, json.loads(pinned.ANSWERS.read_text())

    formula = features._formula

    def moves(predictor):
        for name, (model, options) in by_kind[pinned.is_for_language(predictor)].items():
            if predictor.predict(model, **options).latency_ms != pytest.approx(before[predictor.name][name][0], 2e-4):
                return True
        return False

    def shows(name):
        with monkeypatch.context() as patch:
            patch.setattr(features, "_formula", lambda asked: lambda f: (3 if asked == name else 1) * formula(asked)(f))
            return any(map(moves, users[name]))

    assert not (hidden := [name for name in users if not shows(name)]), " ".join(hidden)
