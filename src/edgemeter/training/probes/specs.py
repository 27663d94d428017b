"""Every generator, and one runnable probe from a generator and a seed."""

from dataclasses import dataclass

from edgemeter.formats.catalog import FORMATS
from edgemeter.formats.reading import read_bytes
from edgemeter.formats.writing import new_builder, write_model
from edgemeter.graph.builder import GraphBuilder
from edgemeter.graph.model import Graph
from edgemeter.lowering.dialects import dialect_of, is_probed
from edgemeter.training.probes import deployed as deployed_probes
from edgemeter.training.probes import hybrids as hybrid_probes
from edgemeter.training.probes import layers as layer_probes
from edgemeter.training.probes import networks as network_probes
from edgemeter.training.probes import portable as portable_probes
from edgemeter.training.probes import staged as staged_probes
from edgemeter.training.probes import streams as stream_probes
from edgemeter.training.probes import survey as survey_probes
from edgemeter.training.probes import transformers as transformer_probes
from edgemeter.training.probes.sampling import ProbeGenerator, Sampler, rough_size

_MODULES = (
    survey_probes,
    layer_probes,
    stream_probes,
    network_probes,
    transformer_probes,
    hybrid_probes,
    staged_probes,
    deployed_probes,
    portable_probes,
)
_GENERATORS: list[ProbeGenerator] = [generator for module in _MODULES for generator in module.GENERATORS]
_MAX_ELEMENTS = 4e6
_LARGE_CHANCE = 0.05  # a few probes are far larger than the rest, to stretch the trained range
_LARGE_NETWORK_CHANCE = 0.35  # only networks of a real model's size show how little of one stays in the caches


@dataclass(frozen=True, slots=True)
class ProbeSpec:
    """One generator in one precision: the unit that the budget is shared among."""

    generator: ProbeGenerator
    precision: str
    share: float

    @property
    def name(self) -> str:
        return f"{self.generator.name}/{self.precision}"


def specs_for(model_format: str) -> list[ProbeSpec]:
    shares = dict(FORMATS[model_format].precisions)
    specs = []
    for generator in _GENERATORS:
        if not is_probed(generator.name, dialect_of(model_format)):
            continue
        precisions = [precision for precision in generator.precisions if precision in shares]
        total = sum(shares[precision] for precision in precisions)
        specs += [
            ProbeSpec(generator, precision, generator.share * shares[precision] / total) for precision in precisions
        ]
    return specs


def draw_net(spec: ProbeSpec, model_format: str, seed: int, scale: float = 1.0, pick: int = 0) -> GraphBuilder:
    """Draws until a probe fits the size limits, which `scale` multiplies. Each `pick` is another probe."""
    draw = Sampler(f"{spec.name}/{seed}/{pick}" if pick else f"{spec.name}/{seed}")
    draw.number = seed
    draw.scale = scale
    generator = spec.generator
    draw.large = large = draw.chance(_LARGE_NETWORK_CHANCE if generator.whole else _LARGE_CHANCE)
    macs_limit = generator.macs * scale * ((4 if generator.whole else 20) if large else 1)
    weight_limit = generator.weight_mb * 2**20 * scale * ((2 if generator.whole else 3) if large else 1)
    for attempt in range(1, 2000):
        net = new_builder(model_format, spec.precision)
        try:
            spec.generator.build(net, draw)
        except ValueError:  # a window larger than its image
            continue
        if generator.first:  # it has fixed sizes
            return net
        macs, weight_bytes, largest = rough_size(net)
        slack = 1 + attempt // 20  # some recipes have no small members
        fits = macs <= macs_limit * slack and weight_bytes <= weight_limit * slack and largest <= _MAX_ELEMENTS
        if fits and (not large or attempt > 15 or macs > macs_limit / 20 or weight_bytes > weight_limit / 3):
            return net
    raise ValueError(f"generator {spec.name} draws nothing that fits")


def runnable(net: GraphBuilder, name: str) -> tuple[Graph, bytes]:
    """The file's bytes, and their Graph as the reader of users' models sees it."""
    data = write_model(net)
    return read_bytes(f"probe {name}", data), data
