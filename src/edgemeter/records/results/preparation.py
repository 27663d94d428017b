"""What a rewrite of a model did, and how its result compares with the original."""

import msgspec

from edgemeter.records.results.inspection import Port
from edgemeter.records.results.shown import Shown
from edgemeter.records.setup import Setup


class Check(msgspec.Struct, frozen=True, kw_only=True):
    """Two models side by side. Where they could not be run, `obstacle` says why and the figures are None."""

    tolerance: float
    obstacle: str | None = None
    runtime: str | None = None  # that ran the result
    samples: int = 0
    max_difference: float | None = None
    scaled_difference: float | None = None  # what the tolerance bounds
    worst_output: str | None = None
    same_top_class: float | None = None  # the share of rows, in the output of scores where it is lowest
    task: str | None = None  # what `agreement` means: classifier, detector or embedding
    agreement: float | None = None
    held_out: bool | None = None  # whether calibration saw none of the samples


class LayerError(msgspec.Struct, frozen=True, kw_only=True):
    """One layer, or a group of them that was not worth splitting."""

    name: str
    op: str
    layers: int
    error: float  # of the outputs, as a share of their size, when these alone are quantized
    in_float: bool


class Preparation(Shown, frozen=True, kw_only=True):
    """A file or folder that was written from a model."""

    model: str
    output: str
    format: str
    check: Check
    inputs: tuple[Port, ...] = ()
    outputs: tuple[Port, ...] = ()
    initializer: str | None = None
    bytes_before: int | None = None
    bytes_after: int | None = None
    latency_before_ms: float | None = None
    latency_after_ms: float | None = None
    setup: Setup | None = None  # of both latencies
    calibration: str | None = None
    layer_errors: tuple[LayerError, ...] = ()  # the largest first, if layers were searched for
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
