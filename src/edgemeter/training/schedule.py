"""Which probe to make next."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from edgemeter.training.drift import DriftCorrector
from edgemeter.training.fit.journal_fit import probe_prior, surveyed
from edgemeter.training.fit.prior import Coefficients
from edgemeter.training.fit.solver import fit
from edgemeter.training.fit.uncertainty import left_out_sigmas
from edgemeter.training.journal import Sample, Use
from edgemeter.training.probes.specs import ProbeSpec

_FIRST_PROBES = 3  # of every spec, before time decides
_GIVE_UP_AFTER = 3
_QUICK_STEPS = 8
_USES: tuple[Use, ...] = ("train", "validate", *("train",) * 6)


class Schedule:
    """Every spec gets its share of the time. The shares follow the fit's errors as the build goes."""

    def __init__(
        self, specs: list[ProbeSpec], done: Sequence[Sample], first_seed: int = 0, surveys: bool = True
    ) -> None:
        self.surveys = surveys  # the hardware first, which a further count of threads does not need
        self.first_seed = first_seed
        self.specs = {spec.name: spec for spec in specs}
        self.boost = dict.fromkeys(self.specs, 1.0)
        self.focus = dict.fromkeys(self.specs, 1.0)  # from the models that the build is for
        self.spent: defaultdict[str, float] = defaultdict(float)
        self.seeds: Counter[str] = Counter()
        self.accepted: Counter[str] = Counter()
        self.refused: Counter[str] = Counter()
        self.networks = 0
        for sample in (each for each in done if each.is_probe):
            self.spent[sample.arm] += sample.cost_s
            self.seeds[sample.arm] = max(self.seeds[sample.arm], sample.seed + 1 - first_seed)
            self.accepted[sample.arm] += 1
            self.networks += sample.whole

    def next(self) -> tuple[ProbeSpec, int, Use]:
        def need(spec: ProbeSpec) -> tuple[int, float]:
            if self.seeds[spec.name] < spec.generator.first * self.surveys:
                return -1, self.seeds[spec.name]
            first = min(self.seeds[spec.name], _FIRST_PROBES)
            late = spec.generator.whole and (
                first > 0 or spec.precision != "float32"
            )  # networks are too dear to go first
            share = spec.share * self.boost[spec.name] * self.focus[spec.name]
            return _FIRST_PROBES if late else first, self.spent[spec.name] / share

        spec = min(self.specs.values(), key=need)
        self.seeds[spec.name] += 1
        self.networks += spec.generator.whole
        return (
            spec,
            self.first_seed + self.seeds[spec.name] - 1,
            _USES[self.networks % len(_USES)] if spec.generator.whole else "train",
        )

    def has_tried_all(self) -> bool:
        return all(self.seeds[name] for name, spec in self.specs.items() if not spec.generator.whole)

    def charge(self, spec: ProbeSpec, seconds: float) -> None:
        self.spent[spec.name] += seconds

    def typical_s(self, spec: ProbeSpec) -> float:
        """What one of its probes has cost so far."""
        return self.spent[spec.name] / max(self.seeds[spec.name] - 1, 1)

    def record(self, spec: ProbeSpec, seconds: float, *, accepted: bool) -> None:
        """A spec whose first probes are all refused holds an op that this runtime lacks."""
        self.spent[spec.name] += seconds
        self.accepted[spec.name] += accepted
        self.refused[spec.name] += not accepted
        if not self.accepted[spec.name] and self.refused[spec.name] >= _GIVE_UP_AFTER:
            self.specs.pop(spec.name, None)

    def refocus(self, samples: Sequence[Sample], recorded: Coefficients) -> None:
        """Give more time to the specs whose probes a quick fit is least sure of, or explains worst."""
        training = [sample for sample in samples if sample.is_probe and sample.use != "validate"]
        data = surveyed(training, DriftCorrector(samples))
        prior = probe_prior(data, recorded)
        found = fit(data, prior, _QUICK_STEPS)
        errors = np.hypot(np.log(found.ms / data.ms), left_out_sigmas(data, prior, found))
        by_spec = defaultdict(list)
        for sample, error in zip(training, errors, strict=True):
            by_spec[sample.arm].append(min(error, 0.5))
        layers = {name: spec for name, spec in self.specs.items() if not (spec.generator.whole or spec.generator.first)}
        boost = {name: (sum(by_spec[name]) + 0.25) / (len(by_spec[name]) + 1) for name in layers}
        usual = np.average(list(boost.values()), weights=[spec.share for spec in layers.values()])
        self.boost.update({name: float(np.clip(value / usual, 0.6, 3)) for name, value in boost.items()})
