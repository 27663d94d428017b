"""The verdicts of every shipped predictor on the real models, against a budget of ten times each prediction."""

import runpy
import sys
import tempfile
from collections import Counter
from pathlib import Path

import edgemeter
from edgemeter.predictor.catalogue import SHIPPED
from edgemeter.predictor.prediction import judged
from edgemeter.records.budget import Budget

ROOM = 10
SNAPSHOT = runpy.run_path(str(Path(__file__).parents[1] / "scripts" / "snapshot.py"))


def main():
    predictors = [edgemeter.Predictor.load(path) for path in sorted(SHIPPED.glob("*.predictor"))]
    verdicts, causes, unsound = Counter(), Counter(), 0
    with tempfile.TemporaryDirectory() as scratch:
        for _, model in SNAPSHOT["read"](sorted(SNAPSHOT["SHARED"].glob("models/*/*")), Path(scratch)):
            if isinstance(model, edgemeter.EdgemeterError):
                print(f"not read: {model}")
                continue
            for predictor in predictors:
                try:
                    found = predictor.predict(model)
                except edgemeter.EdgemeterError:
                    verdicts["no prediction"] += 1
                    continue
                verdict = judged(found, Budget(ROOM * found.latency_ms)).verdict
                verdicts[verdict] += 1
                grave = [doubt.code for doubt in found.doubts if doubt.kind != "bounded"]
                unsound += bool(grave) and verdict in ("fits", "close")
                causes.update((grave or ["the interval"])[:1] if verdict != "fits" else [])
    print(f"{len(predictors)} predictors: {dict(verdicts.most_common())}")
    print(f"first cause, where it does not fit: {dict(causes.most_common())}")
    print(f"passed beside a doubt with no bound: {unsound} (target 0)")
    return bool(unsound)


if __name__ == "__main__":
    sys.exit(main())
