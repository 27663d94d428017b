"""Everything that changes a latency, besides the model."""

import msgspec

# What a device has to hand, or how it happens to be. A Setup records these, but they make no other Setup.
_INCIDENTAL = frozenset(("temperature_c", "root", "runtimes", "ram_bytes", "storage_bytes"))


class Cluster(msgspec.Struct, frozen=True):
    """Cores that share a clock."""

    cpus: tuple[int, ...]
    max_khz: int | None


class Setup(msgspec.Struct, frozen=True, kw_only=True):
    """Where and how a latency was taken. What is unknown is None."""

    device: str | None = None
    cpu: str | None = None
    system: str | None = None
    abi: str | None = None  # of the program that ran the model
    runtime: str | None = None
    runtime_version: str | None = None
    delegate: str | None = None
    threads: int | None = None
    cpus: tuple[int, ...] | None = None
    governor: str | None = None
    frequency_khz: int | None = None
    binary_sha256: str | None = None
    product: str | None = None
    device_abi: str | None = None
    clusters: tuple[Cluster, ...] | None = None
    ram_bytes: int | None = None
    storage_bytes: int | None = None
    temperature_c: float | None = None  # at the start
    root: bool | None = None
    runtimes: tuple[str, ...] | None = None  # found on the device, each with its version if it tells that
    cache_type: str | None = None  # of a language model's keys and values: `f16`, or `q8_0/q4_0` where they differ
    flash_attention: bool | None = None
    options: str | None = None  # the runtime's other settings that are not its defaults, as `name=value` words
    simulator: str | None = None  # where no hardware ran the model

    def differences(self, other: "Setup") -> list[str]:
        """The fields that both sides know and that differ, as `field: ours against theirs`."""
        pairs = (
            (name, getattr(self, name), getattr(other, name))
            for name in self.__struct_fields__
            if name not in _INCIDENTAL
        )
        return [f"{name}: {_shown(a)} against {_shown(b)}" for name, a, b in pairs if None not in (a, b) and a != b]

    def updated(self, other: "Setup") -> "Setup":
        """With the fields that `other` knows."""
        known = {name: value for name, value in msgspec.structs.asdict(other).items() if value is not None}
        return msgspec.structs.replace(self, **known)

    def __str__(self) -> str:
        parts = [
            " ".join(filter(None, (self.runtime, self.runtime_version))),
            self.delegate and f"delegate {self.delegate}",
            self.threads and f"{self.threads} thread{'s' if self.threads > 1 else ''}",
            self.cache_type not in (None, "f16") and f"{self.cache_type} cache",
            self.flash_attention and "flash attention",
            self.options,
            self.device if self.device != "local" and self.product is None and self.device_abi else self.product,
            self.cpu or (None if self.device_abi else self.device),
            self.simulator and f"simulated in {self.simulator}",
            self.abi,
            self.frequency_khz and f"{self.frequency_khz / 1000:g} MHz",
            self.cpus and "cores " + ",".join(map(str, self.cpus)),
        ]
        return ", ".join(str(part) for part in parts if part) or "unknown setup"


def _shown(value: object) -> object:
    return "the defaults" if value == "" else value
