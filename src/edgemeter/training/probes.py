"""Every recipe, and one runnable probe from a recipe and a seed."""

from dataclasses import dataclass

from edgemeter.formats.reading import read_bytes
from edgemeter.formats.writing import new_net, write_net
from edgemeter.graph.builder import Net
from edgemeter.graph.model import Graph
from edgemeter.training import layer_probes, network_probes, stream_probes
from edgemeter.training.drawing import Draw, Recipe, rough_size

_PRECISION_SHARES = {
    "tflite": {"float32": 1.0, "int8": 0.6, "uint8": 0.3, "dynamic": 0.2},
    "onnx": {"float32": 1.0, "uint8": 0.12, "int8": 0.1, "qdq": 0.15, "dynamic": 0.08},
}
_MAX_ELEMENTS = 4e6
_LARGE_CHANCE = 0.05  # a few probes are far larger than the rest, to stretch the trained range


@dataclass(frozen=True, slots=True)
class Arm:
    """One recipe in one precision: the unit that the budget is shared among."""

    recipe: Recipe
    precision: str
    share: float

    @property
    def name(self) -> str:
        return f"{self.recipe.name}/{self.precision}"


def arms_for(model_format: str) -> list[Arm]:
    shares, arms = _PRECISION_SHARES[model_format], []
    for recipe in (*layer_probes.RECIPES, *stream_probes.RECIPES, *network_probes.RECIPES):
        precisions = [p for p in recipe.precisions if p in shares and model_format in recipe.formats]
        total = sum(shares[precision] for precision in precisions)
        arms += [Arm(recipe, precision, recipe.share * shares[precision] / total) for precision in precisions]
    return arms


def draw_net(arm: Arm, model_format: str, seed: int, scale: float = 1.0) -> Net:
    """Draws until a probe fits the size limits, which `scale` multiplies."""
    draw = Draw(f"{arm.name}/{seed}")
    large = draw.chance(_LARGE_CHANCE)
    macs_limit = arm.recipe.macs * scale * ((4 if arm.recipe.whole else 20) if large else 1)
    weight_limit = arm.recipe.weight_mb * 2**20 * scale * (3 if large else 1)
    for attempt in range(1, 2000):
        net = new_net(model_format, arm.precision)
        try:
            arm.recipe.build(net, draw)
        except ValueError:  # a window larger than its image
            continue
        macs, weight_bytes, largest = rough_size(net)
        slack = 1 + attempt // 20  # some recipes have no small members
        fits = macs <= macs_limit * slack and weight_bytes <= weight_limit * slack and largest <= _MAX_ELEMENTS
        if fits and (not large or attempt > 15 or macs > macs_limit / 20 or weight_bytes > weight_limit / 3):
            return net
    raise ValueError(f"recipe {arm.name} draws nothing that fits")


def runnable(net: Net, name: str) -> tuple[Graph, bytes]:
    """The file's bytes, and their Graph as the reader of users' models sees it."""
    data = write_net(net)
    return read_bytes(f"probe {name}", data), data
