"""Simulated Arm cores as edgemeter devices: `--device sim://cortex-a76`."""

from edgemeter.extend import Scheme

SCHEME = Scheme(
    name="sim",
    form="sim://CORE",
    pattern=r"sim://(?P<core>[a-z0-9-]+)",
    simulator="edgemeter_simulator.driver:SimulatedCore",
)
