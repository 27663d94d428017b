"""Finding out which kernels an accelerator leaves to the CPU, by what its delegate says of small probes."""

from typing import Any

from edgemeter.lowering.kernel_graph import Rules
from edgemeter.lowering.partitions import HOST, host_rule
from edgemeter.predictor.lowering import lower_for
from edgemeter.records.results.measurement import Delegation, Measurement
from edgemeter.records.runtimes import processor_of
from edgemeter.runtimes.driver import Driver, ModelFile, Runs
from edgemeter.training.probes.specs import draw_net, runnable, specs_for

_SEEDS = 2  # a delegate may refuse one size of an op, and take the others
_SCALE = 0.02


def host_rules(driver: Driver[Any], rules: Rules) -> list[str]:
    """For the kernels of probes that ran wholly on the CPU, and of none that ran wholly on the accelerator."""
    if processor_of(driver.target.setup()) not in ("gpu", "npu"):
        return []
    model_format = driver.target.runtime.format
    specs = [spec for spec in specs_for(model_format) if not spec.generator.whole]
    on_host: set[str] = set()
    accelerated: set[str] = set()
    for seed in range(_SEEDS):
        probes = [ModelFile(*runnable(draw_net(spec, model_format, seed, _SCALE), spec.name)) for spec in specs]
        results = driver.time_each([(probe, Runs()) for probe in probes]) if probes else []
        unsettled = []
        for spec, probe, result in zip(specs, probes, results, strict=True):
            if not (isinstance(result, Measurement) and result.setup.delegate):
                continue
            names = {host_rule(kernel.key) for kernel in lower_for(probe.graph, rules, model_format).kernels[:-1]}
            told = result.delegation or Delegation(None, {}, {})
            if processor_of(result.setup) == HOST or told.delegated_ops == 0:
                on_host |= names
            elif told.fallback_ops == 0:
                accelerated |= names
                continue
            unsettled.append(spec)
        if not accelerated:  # a runtime that never says so shows nothing either way
            return []
        specs = unsettled
    return list(on_host - accelerated)
