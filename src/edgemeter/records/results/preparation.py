"""What a rewrite of a model did, and how its result compares with the original."""

import os

import msgspec

from edgemeter.records.errors import EdgemeterError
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
    agreement_low: float | None = None  # its 90% interval, from the number of samples
    agreement_high: float | None = None
    held_out: bool | None = None  # whether calibration saw none of the samples


class LayerError(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    op: str
    layers: int  # always 1
    error: float  # of the outputs, as a share of their size, when this layer alone is quantized
    in_float: bool  # its arithmetic is, in the result
    step: str  # that it has in the result


class Share(msgspec.Struct, frozen=True, kw_only=True):
    """A mean over samples, with its 90% interval."""

    value: float
    low: float
    high: float
    samples: int


class TradeOff(msgspec.Struct, frozen=True, kw_only=True):
    """One form of a model."""

    change: str
    agreement: float | None
    agreement_low: float | None = None
    agreement_high: float | None = None
    accuracy: Share | None = None
    bytes: int
    latency_ms: float | None
    chosen: bool = False  # it is the one that was written
    command: str | None = None  # that writes it. The float model has none


class NoGain(EdgemeterError):
    """No quantized form both agrees well enough and pays. `trade_offs` has those that were tried."""

    def __init__(self, subject: str | os.PathLike[str], cause: str, fix: str, trade_offs: tuple[TradeOff, ...] = ()):
        super().__init__(subject, cause, fix)
        self.trade_offs = trade_offs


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
    predictor: str | None = None  # that gave them. None: they were measured
    accuracy_before: Share | None = None  # by the labels of the held-out samples
    accuracy_after: Share | None = None
    trade_offs: tuple[TradeOff, ...] = ()  # the float model, and then the quantized forms that were tried
    calibration: str | None = None
    layer_errors: tuple[LayerError, ...] = ()  # the largest first, if layers were searched for
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
