"""The RAM and the flash that a microcontroller's runtime needs, from the tables that have them."""

from functools import cache
from typing import NamedTuple

import networks
import numpy as np
from micro_tables import network_of
from msgspec.structs import replace
from recipes import Recipe

from edgemeter.lowering.dialects import ANY_FORMAT
from edgemeter.lowering.footprint import footprint
from edgemeter.lowering.static_memory import static_amounts
from edgemeter.predictor.lowering import lower_for
from edgemeter.predictor.quantities.memory import MICRO_SLACK_MB, MemoryModel
from edgemeter.records.results.evaluation import Z90
from edgemeter.training.fit.memory_fit import fit_amounts
from edgemeter.training.fit.table_fit import RULES

_KB = 1 / 1024
# What is expected of each amount's coefficient.
_TENSORS = {"overlapped_tensors": 1, "live_tensors": 0.05, "outputs": 0.4, "model": 5 * _KB}
_RECORDS = {"kernels": 0.5 * _KB, "model": 2 * _KB}
_FLASH = {"weights": 1, "other_constants": 1, "kernels": _KB, "channels": 8 / 2**20, "model": 50 * _KB}
_LEAST_SPREAD = 0.1  # a few networks of one family agree better with each other than another will


class Size(NamedTuple):
    network: str
    mb: float

    @property
    def amounts(self):
        return _amounts(self.network)


@cache
def _amounts(network):
    lowered = lower_for(networks.graph(network), frozenset(RULES), ANY_FORMAT, precision="int8")
    return footprint(lowered) | static_amounts(lowered)


def sizes(folder, *columns, **where):
    """The sum of these columns, which are in KB, for each row that has them and a graph."""
    rows = [row for row in networks.records(f"{folder}/latency.csv.xz") if row.items() >= where.items()]
    named = ((Recipe.of(row).name if row["library"] else network_of(row), row) for row in rows if row[columns[0]])
    return [Size(name, sum(float(row[column]) for column in columns) * _KB) for name, row in named if name]


def activations(**where):
    return sizes("stm32-zoo", "activation_ram_kib", **where), _TENSORS


def _parts(runtime):
    """For its RAM and for its flash: the tables whose fits add up to it. TFLite Micro's RAM is worked out instead."""
    if runtime == "cubeai":
        flash = sizes("stm32-zoo", "weights_flash_kib", "code_flash_kib")
        return [activations(), (sizes("stm32-zoo", "runtime_ram_kib"), _RECORDS)], [(flash, _FLASH)]
    if runtime == "stedgeai":
        ram = sizes("stm32n6", "internal_ram_kib", "external_ram_kib")
        return [(ram, _TENSORS | {"live_tensors": 1})], [(sizes("stm32n6", "weights_flash_kib"), _FLASH)]
    if runtime == "tinyengine":
        ram, flash = (sizes("tinyengine", column, runtime=runtime) for column in ("peak_ram_kb", "flash_kb"))
        return [(ram, _TENSORS)], [(flash, _FLASH)]
    return [], [(sizes("tinyengine", "flash_kb", runtime="cmsis-nn" if runtime == "tflm" else "tinyengine"), _FLASH)]


def _fitted(rows, expected):
    return fit_amounts([row.amounts for row in rows], [row.mb for row in rows], expected)


def left_out_mb(rows, expected):
    """Each row's size, with its family left out. In a table of one family, only the row is."""
    families = [networks.family_of(row.network) for row in rows]
    families = families if len(set(families)) > 1 else [row.network for row in rows]
    fits = {
        family: _fitted([row for row, own in zip(rows, families, strict=True) if own != family], expected)
        for family in set(families)
    }
    pairs = zip(rows, families, strict=True)
    return np.array([sum(value * row.amounts[name] for name, value in fits[own].items()) for row, own in pairs])


def _model(parts):
    """The first part is the largest, and sets the interval."""
    if not parts:
        return None
    coefficients = {}
    for part in parts:
        for name, value in _fitted(*part).items():
            coefficients[name] = coefficients.get(name, 0) + value
    rows, expected = parts[0]
    published = np.array([row.mb for row in rows])
    errors = np.abs(np.log((left_out_mb(rows, expected) + MICRO_SLACK_MB) / (published + MICRO_SLACK_MB)))
    spread = round(max(float(np.quantile(errors, 0.9)) / Z90, _LEAST_SPREAD), 4)
    return MemoryModel(
        samples=len(rows), spread=spread, coefficients=networks.rounded(coefficients), slack_mb=MICRO_SLACK_MB
    )


@cache
def _models(runtime):
    return tuple(map(_model, _parts(runtime)))


def with_memory(stored):
    memory, flash = _models(stored.setup.runtime)
    return replace(stored, memory=memory, flash=flash)
