"""Writing a decoder's ops, on the weights that it has."""

from edgemeter.formats.language.decoder import Decoder
from edgemeter.graph import attrs
from edgemeter.graph.model import Node, Shape, Tensor
from edgemeter.graph.ops import Op


class LayerOps:
    """A part is a name within the current layer, such as `attn_q`. A missing tensor raises KeyError."""

    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder
        self.prefix = ""
        self.nodes: list[Node] = []
        self.read: dict[str, Tensor] = {}

    def _name(self, part: str) -> str:
        """A few tensors are stored with no ending."""
        bare = self.prefix + part
        return bare if bare in self.decoder.weights else f"{bare}.weight"

    def has(self, part: str) -> bool:
        return self._name(part) in self.decoder.weights

    def stored(self, name: str) -> Tensor:
        if name not in self.read:
            self.read[name] = Tensor(name, *self.decoder.weights[name], constant=True)
        return self.read[name]

    def operands(self, part: str) -> list[Tensor]:
        """Its weights, and then its bias or scale if it has one."""
        extras = (f"{self.prefix}{part}.{kind}" for kind in ("bias", "scale"))
        return [self.stored(self._name(part)), *(self.stored(name) for name in extras if name in self.decoder.weights)]

    def any_of(self, *parts: str) -> list[Tensor]:
        return [tensor for part in parts if self.has(part) for tensor in self.operands(part)]

    def state(self, part: str, shape: Shape, dtype: str = "float32") -> Tensor:
        return Tensor(self.prefix + part, shape, dtype, constant=True, variable=True)

    def op(
        self, op: Op, part: str, inputs: list[Tensor], shape: Shape | None = None, settings: object = None
    ) -> Tensor:
        result = Tensor(self.prefix + part, shape or inputs[0].shape, "float32")
        scope = result.name.rstrip(".")
        self.nodes.append(Node(result.name, op, op.upper(), tuple(inputs), (result,), settings, scope=scope))
        return result

    def view(self, part: str, x: Tensor, width: int) -> Tensor:
        """Some of each token's values."""
        return self.op(Op.RESHAPE, part, [x], (*x.dims[:-1], width))

    def norm(self, part: str, x: Tensor) -> Tensor:
        if not self.has(part):
            return x
        operands = self.operands(part)
        op = Op.LAYER_NORM if len(operands) > 1 else Op.RMS_NORM
        return self.op(op, part, [x, *operands], settings=attrs.Row(operands[0].dims[-1]))

    def dense(self, part: str, x: Tensor, experts: int = 0) -> Tensor:
        weights, *bias = self.operands(part)
        *_, columns, depth = (1, *weights.dims)
        if depth != x.dims[-1] or len(weights.dims) > 2 + bool(experts):
            raise ValueError(part)
        product = attrs.MatMul(depth, experts=experts)
        return self.op(Op.DENSE, part, [x, weights, *bias], (*x.dims[:-1], columns), product)

    def gated(self, part: str, x: Tensor, gate: Tensor, curve: Op = Op.SILU) -> Tensor:
        return self.op(Op.MUL, f"{part}_mul", [self.op(curve, f"{part}_act", [gate]), x])
