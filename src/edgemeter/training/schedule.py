"""Which probe to make next."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from edgemeter.training.drift import DriftCorrector
from edgemeter.training.fit.additive import fit_additive
from edgemeter.training.fit.journal_fit import probe_dataset
from edgemeter.training.journal import Sample, Use
from edgemeter.training.probes.specs import ProbeSpec

_FIRST_PROBES = 3  # of every arm, before time decides
_GIVE_UP_AFTER = 3
_USES: tuple[Use, ...] = ("train", "validate", "train", "interval", "train", "train", "train", "train")


class Schedule:
    """Every arm gets its share of the time. The shares follow the fit's errors as the build goes."""

    def __init__(self, specs: list[ProbeSpec], done: Sequence[Sample], first_seed: int = 0) -> None:
        self.first_seed = first_seed
        self.specs = {arm.name: arm for arm in specs}
        self.doubt = dict.fromkeys(self.specs, 1.0)
        self.spent: defaultdict[str, float] = defaultdict(float)
        self.seeds: Counter[str] = Counter()
        self.accepted: Counter[str] = Counter()
        self.refused: Counter[str] = Counter()
        self.networks = 0
        for sample in (each for each in done if each.use != "anchor"):
            self.spent[sample.arm] += sample.cost_s
            self.seeds[sample.arm] = max(self.seeds[sample.arm], sample.seed + 1 - first_seed)
            self.accepted[sample.arm] += 1
            self.networks += sample.whole

    def next(self) -> tuple[ProbeSpec, int, Use]:
        def need(arm: ProbeSpec) -> tuple[int, float]:
            first = min(self.seeds[arm.name], _FIRST_PROBES)
            late = arm.generator.whole and (
                first > 0 or arm.precision != "float32"
            )  # networks are too dear to go first
            return _FIRST_PROBES if late else first, self.spent[arm.name] / (arm.share * self.doubt[arm.name])

        arm = min(self.specs.values(), key=need)
        self.seeds[arm.name] += 1
        self.networks += arm.generator.whole
        return (
            arm,
            self.first_seed + self.seeds[arm.name] - 1,
            _USES[self.networks % len(_USES)] if arm.generator.whole else "train",
        )

    def has_tried_all(self) -> bool:
        return all(self.seeds[name] for name, arm in self.specs.items() if not arm.generator.whole)

    def charge(self, arm: ProbeSpec, seconds: float) -> None:
        self.spent[arm.name] += seconds

    def typical_s(self, arm: ProbeSpec) -> float:
        """What one of its probes has cost so far."""
        return self.spent[arm.name] / max(self.seeds[arm.name] - 1, 1)

    def record(self, arm: ProbeSpec, seconds: float, *, accepted: bool) -> None:
        """An arm whose first probes are all refused holds an op that this runtime lacks."""
        self.spent[arm.name] += seconds
        self.accepted[arm.name] += accepted
        self.refused[arm.name] += not accepted
        if not self.accepted[arm.name] and self.refused[arm.name] >= _GIVE_UP_AFTER:
            self.specs.pop(arm.name, None)

    def refocus(self, samples: Sequence[Sample]) -> None:
        """Give more time to the arms that a quick fit explains worst, or has seen least of."""
        training = [sample for sample in samples if sample.use == "train"]
        data = probe_dataset(training, DriftCorrector(samples))
        errors = np.abs(np.log(data.totals(fit_additive(data, sweeps=5)[1]) / data.ms))
        by_arm = defaultdict(list)
        for sample, error in zip(training, errors, strict=True):
            by_arm[sample.arm].append(min(error, 0.5))
        layers = {name: arm for name, arm in self.specs.items() if not arm.generator.whole}
        doubt = {name: (sum(by_arm[name]) + 1.0) / (len(by_arm[name]) + 4) for name in layers}
        usual = np.average(list(doubt.values()), weights=[arm.share for arm in layers.values()])
        self.doubt.update({name: float(np.clip(value / usual, 0.6, 3)) for name, value in doubt.items()})
