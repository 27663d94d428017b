"""Fitting all the tables, each from what its kin taught: runtime and processor first, then cores, then the table.

Every step is the package's one `fit`. The coefficients of one step are the expected costs of the next.
"""

from collections import Counter, defaultdict
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import published
from msgspec.structs import replace
from published import Row

from edgemeter.training.fit.dataset import Dataset
from edgemeter.training.fit.prior import kin_prior, load_prior
from edgemeter.training.fit.solver import fit
from edgemeter.training.fit.table_fit import ALWAYS

_FULL_WEIGHT = 3  # networks of a family. Many more are variants of those, and say little more
_NOISE = {"ncnn cpu": 0.1, "ncnn gpu": 0.08}  # its contributors timed under no common conditions
_KERNEL_WEIGHT = 0.05  # of one profiled GPU kernel, beside a network


class Fitted(NamedTuple):
    coefficients: dict
    ms: np.ndarray  # of each of the table's rows
    data: Dataset
    kin_data: Dataset


def weights(families):
    counts = Counter(families)
    return np.array([min(_FULL_WEIGHT / counts[family], 1) ** 0.5 for family in families])


def pooled(tables):
    """The rows of a typical device: each one's geometric mean, once every table's own pace is taken out."""
    items = {item: index for index, item in enumerate(dict.fromkeys(row[:2] for each in tables for row in each.rows))}
    logs, paces = np.full((len(tables), len(items)), np.nan), np.zeros(len(tables))
    for own, table in zip(logs, tables, strict=True):
        own[[items[row[:2]] for row in table.rows]] = np.log([row.ms for row in table.rows])
    for _ in range(6):
        typical = np.nanmean(logs - paces[:, None], axis=0)
        paces = np.nanmean(logs - typical, axis=1)
    return [Row(*item, ms) for item, ms in zip(items, np.exp(typical), strict=True)]


@lru_cache(400)
def _dataset(names, family):
    """Of these tables together. A family that is left out has no part in their paces either."""
    tables = [each for each in published.tables() if each.name in names]
    kept = [each._replace(rows=[row for row in each.rows if row.family != family]) for each in tables]
    rows = pooled(kept) if len(tables) > 1 else tables[0].rows
    models, ms = [published.kernels(*row[:2]) for row in rows], [row.ms for row in rows]
    families = [{row.family} for row in rows]
    weight = weights([row.family for row in rows]).tolist()
    if tables[0].kin[0] == "tflite gpu":
        phones = [each.setup.device for each in tables]
        for having, kernel, times in published.gpu_kernels():
            if times.keys() >= set(phones):
                models.append(kernel)
                families.append(having)
                weight.append(_KERNEL_WEIGHT)
                ms.append(np.exp(np.mean([np.log(times[phone]) for phone in phones])))
    return Dataset(models, ms, weight), families


def fit_kin(tables, family=None, wanted=lambda table: True):
    """Each wanted table's fit by its name, and each widest group's. No step sees a row of `family`."""
    found, groups = {}, {}

    def step(group, depth, base, learned, kin_data):
        is_one = len(group) == 1
        data, families = _dataset(tuple(each.name for each in group), None if is_one else family)
        prior = kin_prior(base, learned) if learned else base
        result = fit(data.only(np.flatnonzero([each != {family} for each in families])), prior)
        if depth == 1:
            groups[group[0].kin[0]], kin_data = result.coefficients, data
        if is_one:
            found[group[0].name] = Fitted(result.coefficients, result.ms[: len(group[0].rows)], data, kin_data)
            return
        while len(parts := _split(group, depth)) == 1:
            depth += 1
        for part in parts:
            if any(map(wanted, part)):
                step(part, depth + 1, base, result.coefficients, kin_data)

    for group in _split(tables, 0):
        if any(map(wanted, group)):
            step(group, 1, widest_prior(group), None, None)
    return found, groups


def widest_prior(group):
    keys = {key for each in group for row in each.rows for key in published.kernels(*row[:2]).keys}
    if group[0].kin[0] == "tflite gpu":
        keys.update(kernel.keys[0] for _, kernel, _ in published.gpu_kernels())
    prior = load_prior(group[0].kin[0].split()[1], sorted(keys.union(ALWAYS)))
    return replace(prior, noise=_NOISE.get(group[0].kin[0], prior.noise))


def _split(tables, depth):
    parts = defaultdict(list)
    for table in tables:
        parts[(*table.kin, table.name)[depth]].append(table)
    return list(parts.values())


def left_out_ms(tables, family):
    """For each table that has the family: its rows' times, from fits that saw that family on no device."""
    found, _ = fit_kin(tables, family, lambda table: any(row.family == family for row in table.rows))
    return {name: fitted.ms for name, fitted in found.items()}


def cross_validate(tables, mapper=map):
    """By table: each row's time with its family left out."""
    families = sorted({row.family for table in tables for row in table.rows})
    predicted = {table.name: np.zeros(len(table.rows)) for table in tables}
    for family, found in zip(families, mapper(left_out_ms, [tables] * len(families), families), strict=True):
        for table in (each for each in tables if each.name in found):
            own = np.array([row.family == family for row in table.rows])
            predicted[table.name][own] = found[table.name][own]
    return predicted
