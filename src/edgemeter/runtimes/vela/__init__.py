"""Arm's Ethos-U NPUs, as their compiler Vela estimates them."""

from edgemeter.runtimes.runtime import Runtime

_MACS_A_CYCLE = {"u55": (32, 64, 128, 256), "u65": (256, 512), "u85": (128, 256, 512, 1024, 2048)}

RUNTIME = Runtime(
    name="vela",
    formats=("tflite",),
    delegates=tuple(f"ethos-{npu}-{macs}" for npu, sizes in _MACS_A_CYCLE.items() for macs in sizes),
    default_delegate="ethos-u55-128",
    driver="edgemeter.runtimes.vela.driver:Vela",
    is_estimate=True,
)
