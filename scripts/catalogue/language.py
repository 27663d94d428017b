"""Predictors for GGUF files and configs, from the published speeds of language models."""

import math
from statistics import median

import language_tables
import networks
import numpy as np
import published
from language_tables import ONLY_ON_CPUS, priced
from msgspec.structs import replace

from edgemeter.formats.language.header import TYPE_NUMBERS
from edgemeter.lowering.rows import KernelKey
from edgemeter.predictor.file import Caveat, CostModel, PredictorFile
from edgemeter.records.results.evaluation import Z90, Scored, score
from edgemeter.training.fit.dataset import Dataset
from edgemeter.training.fit.memory_fit import fit_memory
from edgemeter.training.fit.prior import load_prior
from edgemeter.training.fit.solver import fit

_TYPED = ("gather/{}/", "dense/{}/", "dense/{}/vector", "dense/{}/routed")
_UNTYPED = ("layer_norm/float32/", "gelu/float32/", "softmax/float32/", "sum/float32/")
_LEAST_SIGMA = 0.08  # where the cores' clocks follow their heat, as a Pi's and a phone's do


def dataset(table):
    return Dataset([priced(*row[:3])[0] for row in table.rows], [row.ms for row in table.rows])


def every_key(data):
    keys = {*data.members, *map(KernelKey, _UNTYPED)}
    return sorted(keys.union(KernelKey(each.format(dtype)) for each in _TYPED for dtype in TYPE_NUMBERS))


def left_out(table, prior):
    """Each row's time from a fit without its model."""
    data, models = dataset(table), np.array([row.model for row in table.rows])
    found = np.zeros(len(models))
    for model in set(models):
        found[models == model] = fit(data.only(np.flatnonzero(models != model)), prior).ms[models == model]
    return found


def predictor(table, prior, vouched=()):
    """Its validation leaves out one model at a time. The kinds in `vouched` count as timed."""
    data, models, predicted = dataset(table), np.array([row.model for row in table.rows]), left_out(table, prior)
    errors = np.abs(np.log(predicted / data.ms))

    def reach(own):
        return max(float(np.quantile(own, 0.9)), Z90 * _LEAST_SIGMA * bool(table.setup.threads))

    reaches = {each: math.exp(reach(errors[models != each])) for each in set(models)}
    judged = [
        Scored(row.model, row.ms, ms, ms / reaches[row.model], ms * reaches[row.model])
        for row, ms in zip(table.rows, predicted.tolist(), strict=True)
    ]
    recipes = sorted({row.recipe for row in table.rows})
    types = " and ".join(recipes) if len(recipes) < 4 else f"{len(recipes)} types of weights"
    kinds = {
        key: CostModel(
            samples=len(data.members.get(key, ())) or int(key in vouched),
            spread=0,
            limits={},
            coefficients=networks.rounded(each),
        )
        for key, each in fit(data, prior).coefficients.items()
    }
    if table.setup.flash_attention:  # so that is what its costs of attention are of
        kinds[KernelKey("matmul/float32/flash")] = kinds[KernelKey("matmul/float32/")]
    return PredictorFile(
        date=table.date,
        setup=table.setup,
        model_format="gguf",
        rules=(),
        spread=round(reach(errors) / Z90, 4),
        validation=replace(score(judged), models=(), raw=None),
        scope=f"{len(reaches)} language models, in {types}" + (f" ({table.note})" if table.note else ""),
        credit=table.credit,
        memory=_memory(table),
        kinds=kinds,
    )


def _memory(table):
    if not table.peaks:
        return None
    memory = fit_memory(table.peaks, "llama.cpp")
    return replace(memory, coefficients=networks.rounded(memory.coefficients | ONLY_ON_CPUS))


def _pi5_over_pi4():
    """In time, on four threads, for the 8-bit networks of ncnn's benchmark."""
    rows = {table.name: table.rows for table in published.tables()}
    slower = {row.network: row.ms for row in rows["pi4-ncnn-4threads"] if row.network.endswith("_int8")}
    return median(row.ms / slower[row.network] for row in rows["pi5-ncnn-4threads"] if row.network in slower)


def _following(prior, learned):
    """Expects the costs that another device showed."""
    return replace(prior, costs={term: learned[term.key][term.feature] for term in prior.costs})


def predictors():
    """By name. The Pi 4's table has every type of weights, and the two thinner ones start from it."""
    for table in language_tables.accelerators():
        yield table.name, predictor(table, load_prior("roofline", every_key(dataset(table))))
    pi4, pi5, phone = language_tables.pi4(), language_tables.pi5(), language_tables.pixel6a()
    timed = dataset(pi4)
    keys = every_key(timed)
    prior = load_prior("roofline of cores", keys)
    yield pi4.name, predictor(pi4, prior)
    learned = fit(timed, prior).coefficients
    decoding = [key for key in timed.members if key.variant or key.op != "dense"]
    yield phone.name, predictor(phone, _following(prior, learned), [key for key in decoding if key.op != "dense"])
    yield pi5.name, _with_prompts(predictor(pi5, _following(prior, learned), decoding), learned, _pi5_over_pi4())


def _with_prompts(stored, learned, factor):
    """For a table with no prompt: the arithmetic of many rows is another device's, times `factor`."""
    name = "macs_past_one_row"
    kinds = {
        key: replace(kind, coefficients=kind.coefficients | networks.rounded({name: factor * learned[key][name]}))
        for key, kind in stored.kinds.items()
        if name in kind.coefficients
    }
    # It is no slower than the older board, and its 8-bit dot products could make it as much faster again.
    message = "products of many rows, whose speed is scaled from the Pi 4's"
    caveat = Caveat(message, round(1 / factor, 1), round(factor, 2), tuple(key for key in kinds if key.op == "dense"))
    return replace(stored, kinds=stored.kinds | kinds, caveat=caveat)
