"""The layers that keep a state of fixed size, where attention keeps a cache."""

from edgemeter.formats.language.layer_ops import LayerOps
from edgemeter.graph import attrs
from edgemeter.graph.model import Tensor
from edgemeter.graph.ops import Op


def gated_convolution(ops: LayerOps, x: Tensor) -> Tensor:
    packed = ops.dense("shortconv.in_proj", x)
    before, after, data = (ops.view(f"shortconv.{name}", packed, x.dims[-1]) for name in "bcx")
    mixed = _convolved(ops, "shortconv.conv", ops.op(Op.MUL, "shortconv.bx", [before, data]))
    return ops.dense("shortconv.out_proj", ops.op(Op.MUL, "shortconv.y", [after, mixed]))


def mamba(ops: LayerOps, x: Tensor) -> Tensor:
    packed = ops.dense("ssm_in", x)
    y = _scanned(ops, Op.SELECTIVE_SCAN, packed, [])
    skipped = ops.op(Op.ADD, "ssm_skip", [y, ops.op(Op.MUL, "ssm_d", [y, *ops.operands("ssm_d")])])
    gated = ops.gated("ssm", skipped, ops.view("ssm_z", packed, y.dims[-1]))
    return ops.dense("ssm_out", ops.norm("ssm_norm", gated))


def delta_rule(ops: LayerOps, x: Tensor) -> Tensor:
    packed = ops.dense("attn_qkv" if ops.has("attn_qkv") else "ssm_in", x)
    rates = [ops.dense(part, x) for part in ("ssm_alpha", "ssm_beta", "ssm_ba") if ops.has(part)]
    y = _scanned(ops, Op.DELTA_RULE, packed, rates)
    gate = ops.dense("attn_gate", x) if ops.has("attn_gate") else ops.view("ssm_z", packed, y.dims[-1])
    return ops.dense("ssm_out", ops.gated("ssm", ops.norm("ssm_norm", y), gate))


def _convolved(ops: LayerOps, part: str, x: Tensor) -> Tensor:
    operands = ops.operands(part)
    channels, taps = operands[0].dims
    recent = ops.state(f"{part}.state", (taps - 1, channels))
    return ops.op(Op.CAUSAL_CONV, part, [x, *operands, recent], (*x.dims[:-1], channels), attrs.Scan(taps))


def _scanned(ops: LayerOps, op: Op, packed: Tensor, rates: list[Tensor]) -> Tensor:
    x = ops.view("ssm_x", packed, ops.operands("ssm_conv1d")[0].dims[0])
    x = ops.op(Op.SILU, "ssm_conv_act", [_convolved(ops, "ssm_conv1d", x)])
    channels, depth = ops.operands("ssm_out")[0].dims[-1], ops.decoder.state_size
    if not depth:
        raise ValueError("state_size")
    inputs = [x, *rates, *ops.operands("ssm_a"), *ops.operands("ssm_dt.bias")]
    state = ops.state("ssm_state", (channels, depth))
    return ops.op(op, "ssm_scan", [*inputs, state], (*x.dims[:-1], channels), attrs.Scan(depth))


RECURRENCES = {"convolution": gated_convolution, "mamba": mamba, "delta": delta_rule}
