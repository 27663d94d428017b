"""The kinds of device address, and the transport that reaches each."""

from dataclasses import dataclass

from edgemeter.records.registry import Registry


@dataclass(frozen=True, slots=True, kw_only=True)
class Scheme:
    name: str  # what its addresses begin with
    form: str  # of an address, as messages show it
    pattern: str  # a regular expression for a whole address. Its named groups are the device's `parts`
    # "module:Class", a `Transport` that is made from the device's name and its DeviceSpec.
    transport: str = "edgemeter.devices.local:Local"
    simulator: str | None = None  # "module:Class", a `Driver` that stands in for the hardware, whatever the runtime
    is_phone: bool = False  # then benchmark_model runs its TFLite models, and it is kept cooler
    get_root: str = "Allow sudo without a password"


SCHEMES = Registry(
    "transport",
    Scheme,
    (
        Scheme(name="local", form="local", pattern="local"),
        Scheme(
            name="ssh",
            form="ssh://[USER@]HOST[:PORT]",
            pattern=r"ssh://(?:(?P<user>[\w.][\w.@\\-]*)@)?(?P<host>\w[\w.-]*|\[[\w:.%]+\])(?::(?P<port>\d{1,5}))?/?",
            transport="edgemeter.devices.ssh:Ssh",
        ),
        Scheme(
            name="adb",
            form="adb://SERIAL",
            pattern=r"adb://(?P<host>(?:[\w\[][\w.:\[\]%-]*)?)/?",
            transport="edgemeter.devices.adb:Adb",
            is_phone=True,
            get_root="Run `adb root` on a rooted phone",
        ),
    ),
)
