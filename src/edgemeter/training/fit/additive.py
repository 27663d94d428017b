"""The additive part of the cost models: non-negative least squares on relative error, over whole probes."""

import numpy as np
from scipy import linalg, optimize, sparse

from edgemeter.predictor.features import Array, terms_for
from edgemeter.training.fit.dataset import Dataset

OUTLIER = 0.06  # residuals past this share count less and less

_RIDGE = 1e-4
# Pulls toward zero the terms that no probe depended on much, which could otherwise take any value.
_PRIOR = 0.02


def fit_additive(data: Dataset, sweeps: int = 40) -> tuple[dict[str, dict[str, float]], Array]:
    """Each kind's coefficients, and the milliseconds that they give each kernel."""
    names: list[tuple[str, str]] = []
    blocks, spans, largest = [], [], []
    for kind, members in data.kinds.items():
        terms = terms_for(kind)
        values = data.features(members).matrix(terms).T * data.times[members, None]
        used = np.asarray(values.any(axis=0))
        spans.append(slice(len(names), len(names) + int(used.sum())))
        names += [(kind, term) for term, keep in zip(terms, used, strict=True) if keep]
        blocks.append((members, values[:, used]))
        largest.append((values[:, used] / data.ms[data.probe[members], None]).max(axis=0))
    scale = 1 / np.concatenate(largest)  # at 1, a term fills the whole time of the probe that it matters most to
    per_kernel = sparse.csr_array(
        (
            np.concatenate([values.ravel() for _, values in blocks]),
            (
                np.concatenate([np.repeat(members, values.shape[1]) for members, values in blocks]),
                np.concatenate(
                    [np.tile(np.arange(s.start, s.stop), len(m)) for (m, _), s in zip(blocks, spans, strict=True)]
                ),
            ),
        ),
        shape=(len(data.probe), len(names)),
    ) @ sparse.diags_array(scale)
    summing = sparse.csr_array((1 / data.ms[data.probe], (data.probe, np.arange(len(data.probe)))))
    design = (summing @ per_kernel).tocsr()

    solution, weights = np.zeros(len(names)), data.sample_weight
    for _ in range(4):
        weighted = sparse.diags_array(weights) @ design
        gram, target = (design.T @ weighted).toarray(), np.asarray(weighted.sum(axis=0)).ravel()
        gram[np.diag_indices_from(gram)] += _RIDGE * gram.diagonal() + _PRIOR**2
        _descend(gram, target, solution, spans, sweeps)
        ratio = np.maximum(design @ solution, 1e-3)
        # Weights under which squared relative error behaves as a robust loss on the logarithm.
        error = np.maximum(np.abs(np.log(ratio)), 1e-6)
        weights = (
            data.sample_weight
            * np.minimum(1, OUTLIER / error)
            * np.clip(error / np.maximum(abs(ratio - 1), 1e-6) / ratio, 0.1, 3)
        )

    coefficients: dict[str, dict[str, float]] = {kind: {} for kind in data.kinds}
    for (kind, term), value in zip(names, solution * scale, strict=True):
        if value > 0:
            coefficients[kind][term] = float(f"{value:.6g}")
    return coefficients, per_kernel @ solution


def _descend(gram: Array, target: Array, solution: Array, spans: list[slice], sweeps: int) -> None:
    """Solve one kind at a time, exactly, with the others held. Kinds share few probes, so this settles fast."""
    factors = [linalg.cholesky(gram[span, span]) for span in spans]
    inverses = [linalg.inv(factor.T) for factor in factors]
    for _ in range(sweeps):
        for span, factor, inverse in zip(spans, factors, inverses, strict=True):
            solution[span] = 0
            solution[span] = optimize.nnls(factor, inverse @ (target[span] - gram[span] @ solution), maxiter=2000)[0]
