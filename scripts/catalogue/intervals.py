"""Intervals from the errors on families that were left out: for familiar models, unfamiliar ones and transformers.

A table has too few families to show three widths. So all tables of one runtime and processor share their ratios.
"""

import math
from collections import defaultdict
from functools import cache
from typing import NamedTuple

import kin
import numpy as np
import published
from msgspec.structs import replace

from edgemeter.predictor.domain import attentiveness, unfamiliarity
from edgemeter.records.results.evaluation import Z90, Scored
from edgemeter.training.fit.domain import descriptors_of, domain_of_families

_THIN = 20  # rows
_LEAST_RATIO = 1.2  # of the two widths. Less may be chance
_MOST_RATIO = 3
# No other family has 3-D convolutions, which one runtime runs 20 times slower than the others. A fit without them
# can't know that, and the shipped fit does. So these errors set no interval, though they are judged by one.
_ALONE_OF_ITS_KIND = "video"


class Steps(NamedTuple):
    """What is added to a familiar model's sigma, in units of it."""

    unfamiliar: float = 0
    attention: float = 0


class Errors(NamedTuple):
    """One entry for each row."""

    logs: np.ndarray  # of the predicted over the published time
    unfamiliarity: np.ndarray
    attention: np.ndarray
    families: np.ndarray

    @staticmethod
    def joined(several):
        return Errors(*map(np.concatenate, zip(*several, strict=True)))

    def only(self, chosen):
        return Errors(*(each[chosen] for each in self))

    def widening(self, steps):
        return np.hypot(1, np.maximum(self.unfamiliarity * steps.unfamiliar, self.attention * steps.attention))

    def step_from(self, familiar):
        if not (len(self.logs) and len(familiar.logs)):
            return 0
        ratio = min(self.spread() / familiar.spread(), _MOST_RATIO)
        return math.sqrt(ratio**2 - 1) if ratio >= _LEAST_RATIO else 0

    def spread(self, steps=None):
        """The sigma of a familiar model, with which the intervals hold nine in ten."""
        sizes, weights = np.abs(self.logs) / self.widening(steps or Steps()), kin.weights(self.families)
        order = np.argsort(sizes)
        reached = np.searchsorted(np.cumsum(weights[order]), 0.9 * weights.sum())
        return round(float(sizes[order[reached]]) / Z90, 4)


def timed_precisions(table):
    """Those in which leaving out a family says something. With one family, nothing of that precision is left."""
    families = defaultdict(set)
    for row in table.rows:
        families[row.precision].add(row.family)
    return {precision for precision, own in families.items() if len(own) > 1 or table.teaches_widest}


@cache
def _domain(name):
    rows = published.table_named(name).rows
    return domain_of_families([row.kernels for row in rows], [row.family for row in rows])


class Intervals:
    """`left_out` has each table's times, from the fits that left out each row's family."""

    def __init__(self, left_out):
        self._left_out = left_out
        self._errors = {table.name: self._errors_of(table) for table in published.tables()}
        self._steps = cache(self._steps_of)

    def _judged(self, table):
        """Each row of a timed precision, with its left-out time and its distance from the other families."""
        precisions = timed_precisions(table)
        found = zip(table.rows, map(float, self._left_out[table.name]), _domain(table.name)[1], strict=True)
        return [(row, ms, distance) for row, ms, distance in found if row.precision in precisions]

    def _errors_of(self, table):
        near = _domain(table.name)[0].near
        if not (judged := self._judged(table)):
            return Errors(np.zeros(0), np.zeros(0), np.zeros(0), np.zeros(0, str))
        return Errors(
            np.log([ms / row.ms for row, ms, _ in judged]),
            np.array([unfamiliarity(distance, near) for _, _, distance in judged]),
            np.array(attentiveness(descriptors_of([row.kernels for row, _, _ in judged]))),
            np.array([row.family for row, _, _ in judged]),
        )

    def _steps_of(self, group, without=None):
        """With no part for the family `without`."""
        tables = [self._errors[each.name] for each in published.tables() if each.kin[0] == group]
        kept = [each.only((each.families != without) & (each.families != _ALONE_OF_ITS_KIND)) for each in tables]
        if not (kept := [each for each in kept if len(each.logs)]):
            return Steps()
        errors = Errors.joined(each._replace(logs=each.logs / each.spread()) for each in kept)
        is_far, attends = errors.unfamiliarity > 0.5, errors.attention > 0.5
        familiar = errors.only(~is_far & ~attends)
        return Steps(errors.only(is_far & ~attends).step_from(familiar), errors.only(attends).step_from(familiar))

    def _evidence(self, table):
        """A thin table has too few errors, and takes those of its nearest kin too."""
        is_thin = len(table.rows) < _THIN and not table.teaches_widest
        tables = [each for each in published.tables() if each.kin == table.kin] if is_thin else [table]
        if not any(len(self._errors[each.name].logs) for each in tables):  # each of them has one family
            tables = [each for each in published.tables() if each.kin[0] == table.kin[0]]
        errors = Errors.joined(self._errors[each.name] for each in tables)
        return errors.only(errors.families != _ALONE_OF_ITS_KIND)

    def spread(self, table):
        return self._evidence(table).spread(self._steps(table.kin[0]))

    def domain(self, table):
        """The older tables hold every sort of CNN. Many of the newer hold one, and say little of any other."""
        far, attention = (round(self.spread(table) * step, 4) for step in self._steps(table.kin[0]))
        domain = replace(_domain(table.name)[0], step=far, attention_step=attention)
        if not table.teaches_widest:
            return domain
        return replace(domain, slope=0) if domain.largest_step else None

    def comparisons(self, table):
        """Each family is judged by the interval that the other families' errors set."""
        evidence, own = self._evidence(table), self._errors[table.name]
        reaches = np.zeros(len(own.logs))
        for family in set(own.families):
            steps = self._steps(table.kin[0], family)
            sigma = evidence.only(evidence.families != family).spread(steps)
            reaches[own.families == family] = np.exp(Z90 * sigma * own.widening(steps))[own.families == family]
        return [
            (row, Scored(row.network, row.ms, ms, ms / reach, ms * reach))
            for (row, ms, _), reach in zip(self._judged(table), reaches.tolist(), strict=True)
        ]
