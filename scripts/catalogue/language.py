"""The published speeds of language models in `../shared/data/llm-edge`, as predictors for GGUF files and configs."""

import math
from collections import defaultdict
from functools import cache
from typing import NamedTuple

import networks
import numpy as np
from msgspec.structs import replace

from edgemeter import Setup
from edgemeter.formats.language.header import TYPE_NUMBERS
from edgemeter.formats.language.sizes import Sizes
from edgemeter.lowering.rows import KernelKey
from edgemeter.predictor.file import CostModel, PredictorFile
from edgemeter.records.hardware import known_hardware
from edgemeter.records.results.evaluation import Z90, Scored, score
from edgemeter.records.tokens import Tokens
from edgemeter.training.fit.dataset import Dataset, Kernels
from edgemeter.training.fit.memory_fit import fit_memory
from edgemeter.training.fit.prior import load_prior
from edgemeter.training.fit.solver import fit
from edgemeter.training.journal import Peak
from edgemeter.training.language_probing import reply_rows

MIN_MODELS = 5  # of distinct sizes, each with both speeds
CREDITS = {
    "mac-llm-bench": "Speeds from enescingoz and contributors, github.com/enescingoz/mac-llm-bench. MIT licence.",
    "rknn-llm": "Speeds from Rockchip, github.com/airockchip/rknn-llm. Rockchip's BSD-style licence.",
}
_LIKE_LLAMA = ("chatglm", "internlm2")  # but for their biases
_RECIPES = ("Q4_K_M", "4BIT", "W8A8", "W4A16")
_TYPED = ("gather/{}/", "dense/{}/", "dense/{}/vector", "dense/{}/routed")
_ONLY_ON_CPUS = {"four_bit_weights": 0.0, "widened_weights": 0.0}
_UNTYPED = ("layer_norm/float32/", "gelu/float32/", "softmax/float32/", "sum/float32/")


class Row(NamedTuple):
    model: str
    recipe: str
    tokens: Tokens  # a prompt or new tokens, and never both
    ms: float


class Table(NamedTuple):
    name: str
    setup: Setup
    credit: str
    rows: list[Row]
    peaks: list[Peak]


@cache
def sizes():
    """By name, for the architectures that edgemeter reads."""
    keys = "layers", "hidden", "ffn", "heads", "kv_heads", "head_dim", "vocab", "tied", "experts", "active_experts"
    return {
        row["arch"]: Sizes(
            "llama" if row["family"] in _LIKE_LLAMA else row["family"],
            *(int(row[key]) for key in keys),
            window=int(row["sliding_window"] or 0),
        )
        for row in networks.records("llm-edge/architectures.csv")
        if row["family"] != "gpt_oss"
    }


@cache
def priced(model, recipe, tokens):
    rows, amounts = reply_rows(sizes()[model].decoder(recipe).graph(model, 1), tokens)
    return Kernels.of(rows), amounts


def _rows(given):
    """llama-bench starts its new tokens with an empty cache, and the others go on from the prompt."""
    model, recipe, prompt = given["arch"], given["weights"].upper(), int(given["prompt_tokens"])
    if given["first_token_ms"] or given["prefill_tokens_per_s"]:
        ms = float(given["first_token_ms"] or 1000 * prompt / float(given["prefill_tokens_per_s"]))
        yield Row(model, recipe, Tokens(prompt, 0), ms)
    if given["decode_tokens_per_s"]:
        tokens = Tokens(0, int(given["new_tokens"]), 0, 0 if given["runtime"] == "llama.cpp" else prompt)
        yield Row(model, recipe, tokens, 1000 * tokens.new / float(given["decode_tokens_per_s"]))


def _peak(given):
    tokens = Tokens(0, 32) if given["runtime"] == "llama.cpp" else Tokens(int(given["prompt_tokens"]), 64)
    amounts = priced(given["arch"], given["weights"].upper(), tokens)[1]
    return Peak(float(given["memory_mb"]), amounts | _ONLY_ON_CPUS)


def tables():
    grouped = defaultdict(list)
    for row in networks.records("llm-edge/throughput.csv.xz"):
        if row["source"] in CREDITS and row["arch"] in sizes() and row["weights"].upper() in _RECIPES:
            grouped[row["device"], row["runtime"]].append(row)
    for (product, runtime), given in grouped.items():
        if len({row["arch"] for row in given}) >= MIN_MODELS:
            first = given[0]
            device = first["soc"].removeprefix("Apple").replace(" ", "").lower()
            known = {"runtime_version": first["runtime_version"], "delegate": first["unit"]}
            known["cpu"] = None if first["soc"] == product else first["soc"]
            known["ram_bytes"] = known_hardware()[device].ram_bytes
            known["flash_attention"] = True if runtime == "llama.cpp" else None
            yield Table(
                f"{device}-{runtime.removesuffix('-lm').replace('.', '')}-{first['unit']}",
                Setup(device=device, product=product, runtime=runtime, **known),
                CREDITS[first["source"]],
                [each for row in given for each in _rows(row)],
                [_peak(row) for row in given if row["memory_mb"]],
            )


def predictor(table):
    """Its validation leaves out one model at a time, with all its rows."""
    data = Dataset([priced(*row[:3])[0] for row in table.rows], [row.ms for row in table.rows])
    keys = {*data.members, *map(KernelKey, _UNTYPED)}
    keys.update(KernelKey(each.format(dtype)) for each in _TYPED for dtype in TYPE_NUMBERS)
    models, left_out = np.array([row.model for row in table.rows]), np.zeros(len(table.rows))
    for model in set(models):
        found = fit(data.only(np.flatnonzero(models != model)), load_prior("roofline", data.members))
        left_out[models == model] = found.ms[models == model]
    errors = np.abs(np.log(left_out / data.ms))
    reaches = {each: math.exp(np.quantile(errors[models != each], 0.9)) for each in set(models)}
    judged = [
        Scored(row.model, row.ms, ms, ms / reaches[row.model], ms * reaches[row.model])
        for row, ms in zip(table.rows, left_out.tolist(), strict=True)
    ]
    memory = fit_memory(table.peaks, "llama.cpp")
    recipes = " and ".join(sorted({row.recipe for row in table.rows}))
    return PredictorFile(
        date="2026",
        setup=table.setup,
        model_format="gguf",
        rules=(),
        spread=round(float(np.quantile(errors, 0.9)) / Z90, 4),
        validation=replace(score(judged), models=(), raw=None),
        scope=f"{len(reaches)} language models, in {recipes}",
        credit=table.credit,
        memory=replace(memory, coefficients=networks.rounded(memory.coefficients | _ONLY_ON_CPUS)),
        kinds={
            key: CostModel(
                samples=len(data.members.get(key, ())), spread=0, limits={}, coefficients=networks.rounded(each)
            )
            for key, each in fit(data, load_prior("roofline", sorted(keys))).coefficients.items()
        },
    )
