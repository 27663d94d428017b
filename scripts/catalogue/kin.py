"""Fitting all the tables, each from what its kin taught: runtime and processor first, then cores, then the table.

Every step is the package's one `fit`. The coefficients of one step are the expected costs of the next.

Tables that share no network get their relative pace from the fit. A table's kin vouch for no precision that it has in
fewer than two families. No table has a batch, so the terms for caches and for an NPU's memory count one sample.

Each runtime's models are lowered as it runs them, where the tables show a gain. TensorRT, Core ML and the RDK X5 fuse
activations and residual sums into a convolution. NPUs, and PyTorch on a GPU, run SiLU as one op. ONNX Runtime on CUDA
keeps padding as a kernel. Arm NN, and ONNX Runtime on a CPU, are lowered as TFLite is.
"""

from collections import Counter, defaultdict
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
import published
from msgspec.structs import replace
from networks import pooled

from edgemeter.training.fit.dataset import Dataset
from edgemeter.training.fit.prior import kin_prior, table_prior
from edgemeter.training.fit.solver import fit
from edgemeter.training.fit.table_fit import ALWAYS

_FULL_WEIGHT = 3  # networks of a family. Many more are variants of those, and say little more
_NOISE = {"ncnn cpu": 0.1, "ncnn gpu": 0.08}  # its contributors timed under no common conditions
# Arm NN's tables have only MobileNets, and TFLite's show what other layers cost on the same processors.
_BORROWS_FROM = {"armnn cpu": "tflite cpu"}
_WITH_STRAYS = ("tflite cpu", "pytorch cpu")  # a few of their many tables are far from the rest
_SWEEP = 300  # rows. So many are one network at many sizes, whose timings are smoother than the usual
_KERNEL_WEIGHT = 0.05  # of one profiled GPU kernel, beside a network


class Fitted(NamedTuple):
    coefficients: dict
    ms: np.ndarray  # of each of the table's rows
    data: Dataset
    kin_data: Dataset


def weights(families):
    counts = Counter(families)
    return np.array([min(_FULL_WEIGHT / counts[family], 1) ** 0.5 for family in families])


@lru_cache(400)
def dataset_of(names, family):
    """Of these tables together. A family that is left out has no part in their paces either."""
    tables = [each for each in published.tables() if each.name in names]
    kept = [each._replace(rows=[row for row in each.rows if row.family != family]) for each in tables]
    average = np.nanmedian if tables[0].kin[0] in _WITH_STRAYS else np.nanmean
    rows = pooled(kept, average) if len(tables) > 1 else tables[0].rows
    models, ms = [row.kernels for row in rows], [row.ms for row in rows]
    families = [{row.family} for row in rows]
    weight = weights([row.family for row in rows]).tolist()
    if tables[0].kin[0] == "tflite gpu" and tables[0].teaches_widest:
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
    found, groups, priors = {}, {}, {}

    def step(group, depth, base, learned, kin_data):
        is_one = len(group) == 1
        teachers = _teachers(group) if depth == 1 else group
        if not any(each.teaches_widest for each in group):
            base = widest_prior(group, base if learned else None)
        prior = kin_prior(base, learned) if learned else base
        if learned and any(len(each.rows) > _SWEEP for each in group):
            prior = replace(prior, noise=prior.noise / 2)
        data, result = _fit_together(teachers, family, prior)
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
            lender = _BORROWS_FROM.get(group[0].kin[0])
            priors[group[0].kin[0]] = widest_prior(_teachers(group), priors.get(lender))
            step(group, 1, priors[group[0].kin[0]], groups.get(lender), None)
    return found, groups


def _teachers(group):
    """Where some tables were timed under one protocol, the others only learn from them."""
    return [each for each in group if each.teaches_widest] or group


def _fit_together(tables, family, prior):
    """Tables that share few networks get their paces from a fit: first to the largest, and then to them all."""
    names = tuple(each.name for each in tables)
    if len(tables) == 1 or all(each.teaches_widest for each in tables):
        data, families = dataset_of(names, family if len(tables) > 1 else None)
        return data, fit(data.only(np.flatnonzero([each != {family} for each in families])), prior)
    data, rows, owners = _side_by_side(names)
    kept = np.array([row.family != family for row in rows])
    counts = Counter(row[:2] for row in rows)
    weight = np.concatenate([weights([row.family for row in each.rows]) for each in tables])
    weight /= [counts[row[:2]] for row in rows]  # a network counts once, however many tables have it
    logs = np.log([row.ms for row in rows])
    chosen = kept & (owners == np.bincount(owners, weight * kept).argmax())
    paced = data.only(np.flatnonzero(kept))
    paced.ms = np.exp(logs)
    for _ in range(2):
        paced.sample_weight = weight * chosen
        errors = logs - np.log(fit(paced, prior).ms)
        paces = [np.median(errors[own]) if (own := kept & (owners == i)).any() else 0 for i in range(len(tables))]
        paced.ms = np.exp(logs - np.take(paces, owners))
        chosen = kept
    return data, fit(paced, prior)


@cache
def _side_by_side(names):
    """The rows of these tables in one Dataset, and the place of each row's table."""
    tables = [each for each in published.tables() if each.name in names]
    rows = [row for each in tables for row in each.rows]
    owners = np.arange(len(tables)).repeat([len(each.rows) for each in tables])
    return Dataset([row.kernels for row in rows], [row.ms for row in rows]), rows, owners


def widest_prior(group, wider=None):
    """With the kinds of kernel that the group has, and those of a wider group's prior."""
    keys = {key for each in group for row in each.rows for key in row.kernels.keys}
    keys.update(term.key for term in (wider.costs if wider else ()))
    if group[0].kin[0] == "tflite gpu":
        keys.update(kernel.keys[0] for _, kernel, _ in published.gpu_kernels())
    prior = table_prior(group[0].kin[0], sorted(keys.union(ALWAYS)))
    return replace(prior, noise=_NOISE.get(group[0].kin[0], prior.noise))


def _split(tables, depth):
    parts = defaultdict(list)
    for table in tables:
        parts[table.kin[depth] if depth < len(table.kin) else table.name].append(table)
    return list(parts.values())


def left_out_ms(tables, family):
    """For each table that has the family: its rows' times, from fits that saw that family on no device.

    A table with no other family has nothing to give its pace.
    """
    found, _ = fit_kin(tables, family, lambda table: {family} < {row.family for row in table.rows})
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
