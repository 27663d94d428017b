"""Simulated Arm cores as edgemeter devices: `--device sim://cortex-a76`.

1. QEMU runs edgemeter's worker as that core. `/proc/cpuinfo` and the caches in `/sys` are a board's, so the runtime
   picks that core's microkernels.
2. A QEMU plug-in counts each block of instructions in the second of two runs, and passes every load and store through a
   model of the caches.
3. The runtime is hollowed, unless the model's values steer it, as with control flow, `top_k` or `non_zero`.
4. Each hot block is scheduled on a model of the core's pipeline. Misses and cold code add stalls.

To add a core that QEMU has, add its table to `cores.toml`, and its peaks to `tests/test_simulator.py`.
"""

from edgemeter.extend import Scheme

SCHEME = Scheme(
    name="sim",
    form="sim://CORE",
    pattern=r"sim://(?P<core>[a-z0-9-]+)",
    simulator="edgemeter_simulator.driver:SimulatedCore",
)
