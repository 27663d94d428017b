"""From whole networks' latencies to a predictor."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from edgemeter.lowering.dialects import ANY_FORMAT
from edgemeter.lowering.kernels import CALL_KEY
from edgemeter.lowering.rows import KernelKey
from edgemeter.predictor.features import Array
from edgemeter.predictor.file import PredictorFile
from edgemeter.records.results.measurement import now
from edgemeter.records.runtimes import facts_named, processor_of
from edgemeter.records.setup import Setup
from edgemeter.training.fit.correction import Boosting, cost_models_of
from edgemeter.training.fit.dataset import Dataset
from edgemeter.training.fit.domain import learn_domain
from edgemeter.training.fit.energy_fit import fit_energy
from edgemeter.training.fit.holdout import Timed, folds, sigma_of, validation
from edgemeter.training.fit.kinship import learned_prior
from edgemeter.training.fit.prior import load_prior
from edgemeter.training.fit.solver import fit

MIN_NETWORKS = 10

# A table shows nothing of what its runtime fuses, so padding is taken as part of the window that reads it.
# An op that some formats spell out gets one form, so that a model costs the same from each.
_PADDING = ("integer_pad+conv", "pad+average_pool", "pad+conv", "pad+max_pool")
RULES = (
    *("chain:layer_norm", "chain:rms_norm", "unify:layer_norm", "unify:rms_norm", "convert:silu"),
    *(*_PADDING, "transpose+matmul"),
)
_REPLACES = {"chain:silu": ("convert:silu",), "keep:padding": _PADDING}  # by a runtime's own rule

# Kernel keys that get a cost model, seen or not. All other ops have a fallback among them.
_FLOAT_KEYS = """
conv/pointwise conv/window conv/narrow conv/grouped depthwise_conv/taps9 dense/vector dense/ max_pool/ average_pool/
lrn/ add/same add/row add/scalar mul/same mul/row mul/scalar div/same pow/scalar relu/ hard_swish/ sigmoid/ sqrt/
softmax/ layer_norm/ top_k/ fft/ mean/outer resize/linear transpose/swap reshape/ slice/ concat/ detection_postprocess/
"""
ALWAYS = (*(KernelKey(key.replace("/", "/float32/")) for key in _FLOAT_KEYS.split()), CALL_KEY)
_THIN = 200  # networks: with fewer, a table borrows from the catalogue
_PLENTY = 3000  # networks: with this many, the tenth that validates is not worth a second fit
_ENOUGH_HELD_OUT = 300
_MAX_ADDITIVE_ROWS = 8000
# Nothing here depends on how a format stores weights or shape operands.
_TREE_FEATURES = """
rows columns depth taps stride width valid operands reuses_input clamp matrix_elements traffic macs reduction
columns_alignment depth_alignment columns_tail
"""
_BOOSTING = Boosting(
    features=tuple(_TREE_FEATURES.split()),
    ranged=("macs", "traffic", "taps"),
    shared_by_op=True,
    max_rounds=70,
    settings={"learning_rate": 0.25, "min_data_in_leaf": 10, "min_sum_hessian_in_leaf": 3.0, "lambda_l2": 10.0},
)


def rules_for(setup: Setup | None) -> tuple[str, ...]:
    """With what the runtime is known to fuse, or to keep apart."""
    setup = setup or Setup()
    facts = facts_named(setup.runtime)
    on_unit = {"gpu": facts.on_gpu, "npu": facts.on_npu}.get(processor_of(setup) or "", ())
    own = dict.fromkeys((*facts.fuses, *on_unit))
    replaced = {rule for each in own for rule in _REPLACES.get(each, ())}
    return (*(rule for rule in RULES if rule not in replaced), *own)


def fit_table(timed: Sequence[Timed], setup: Setup, rules: tuple[str, ...] = RULES) -> PredictorFile:
    """Needs at least two distinct networks, which were lowered with `rules`."""
    data = Dataset([network.kernels for network in timed], [each.ms for each in timed])
    keys = dict.fromkeys((*data.members, *ALWAYS))
    can_borrow = len(timed) < _THIN and rules == rules_for(setup)
    prior = (can_borrow and learned_prior(setup, keys)) or load_prior("networks", keys)
    base = PredictorFile(date=now(), setup=setup, model_format=ANY_FORMAT, rules=rules, spread=0.0, kinds={})

    def trained_on(rows: NDArray[np.intp]) -> tuple[PredictorFile, Array]:
        some = np.random.default_rng(0).permutation(rows)[:_MAX_ADDITIVE_ROWS]
        return cost_models_of(data.only(rows), fit(data.only(some), prior), _BOOSTING, base)

    held: list[int] = []
    predicted: list[float] = []
    for train, test in folds(timed, 10 if len(timed) >= _PLENTY else 5):
        stored, kernel_ms = trained_on(train)
        held += test.tolist()
        predicted += data.totals(kernel_ms)[test].tolist()
        if len(held) >= _ENOUGH_HELD_OUT:
            break
    if len(timed) < _PLENTY:
        stored, _ = trained_on(np.arange(len(timed)))
    sigma, middling = (
        sigma_of(np.log(predicted / data.ms[held])),
        replace(prior, effects=prior.effects[1:2] or prior.effects),
    )
    domain = learn_domain(
        [network.kernels for network in timed], data.ms, sigma, lambda rows: fit(data.only(rows), middling).ms
    )
    checked = validation([timed[row] for row in held], np.array(predicted))
    return replace(stored, spread=sigma, familiar=domain, validation=checked, energy=fit_energy(timed))
