"""How a device is named: `local`, an address, or an entry of `devices.toml`."""

import re
from pathlib import Path
from urllib.parse import unquote

import msgspec

from edgemeter.devices.schemes import SCHEMES, Scheme
from edgemeter.records.errors import EdgemeterError, UsageError, brief, some
from edgemeter.records.files import home, read_text, without_comments

FORMAT_VERSION = 1


class DeviceSpec(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    address: str
    python: str | None = None  # the interpreter that has the runtime's package
    binary: str | None = None  # of benchmark_model or ExecuteNetwork
    folder: str | None = None  # in which edgemeter makes its own, for the lock and the pushed files
    sysfs: str = "/sys"
    cool_below_c: float | None = None

    def __post_init__(self) -> None:
        for key in ("python", "binary", "folder", "sysfs"):
            if re.search(r"[\0-\x1f]", getattr(self, key) or ""):
                raise ValueError(f"`{key}` holds a control character")

    @property
    def is_valid(self) -> bool:
        scheme = SCHEMES.get(self.address.partition(":")[0])
        return bool(scheme and re.fullmatch(scheme.pattern, self.address))

    @property
    def scheme(self) -> Scheme:
        return SCHEMES[self.address.partition(":")[0]]

    @property
    def parts(self) -> dict[str, str | None]:
        """The named groups of its scheme's pattern, such as `host`."""
        match = re.fullmatch(self.scheme.pattern, self.address)
        return match.groupdict() if match else {}


class _File(msgspec.Struct, forbid_unknown_fields=True):
    version: int = FORMAT_VERSION
    devices: dict[str, dict[str, object]] = {}


def _forms() -> str:
    return ", ".join(scheme.form for scheme in SCHEMES)


def devices_file() -> Path:
    return home() / "devices.toml"


def name_of(device: str) -> str:
    """Without the query that gives its settings."""
    return device.partition("?")[0]


def named_devices() -> dict[str, DeviceSpec]:
    path = devices_file()
    if not path.exists() or not path.stat().st_size:
        return {}
    import tomllib

    try:
        document = tomllib.loads(without_comments(re.sub(r"\r+\n?", "\n", read_text(path))))
        if isinstance(version := document.get("version"), int) and version > FORMAT_VERSION:
            cause = f"device format {version} is newer than this release reads ({FORMAT_VERSION})"
            raise EdgemeterError(path, cause, "Upgrade edgemeter")
        tables = msgspec.convert(document, _File).devices
    except (tomllib.TOMLDecodeError, msgspec.ValidationError, RecursionError) as error:
        fix = 'Give each device a [devices.NAME] table with address = "ssh://HOST"'
        raise EdgemeterError(path, f"not a device file ({brief(error, 120)})", fix) from error
    found = {}
    for name, table in tables.items():
        try:
            found[name] = spec = msgspec.convert(table, DeviceSpec)
        except msgspec.ValidationError as error:
            fix = f"Its keys are {', '.join(DeviceSpec.__struct_fields__)}, and only the first is required"
            raise EdgemeterError(path, f"the device {name} is wrong ({brief(error, 120)})", fix) from error
        if not spec.is_valid:
            raise EdgemeterError(path, f"the address of {name} is {spec.address!r}", f"Use one of {_forms()}")
    return found


def find_device(name: str) -> DeviceSpec:
    """An address may carry the file's keys as a query: `ssh://pi?python=/opt/venv/bin/python`."""
    address, _, query = name.partition("?")
    named = {} if "://" in address or address == "local" else named_devices()
    spec = named.get(address) or DeviceSpec(address=address)
    if not spec.is_valid:
        known = f", or one of: {some(list(named), 10)}" if named else f", or a name from {devices_file()}"
        raise UsageError("--device", f"{name!r} is not a device", f"Use {_forms()}{known}")
    given = {key: unquote(value) for key, _, value in (each.partition("=") for each in query.split("&")) if value}
    try:
        return msgspec.convert(msgspec.structs.asdict(spec) | given, DeviceSpec, strict=False)
    except msgspec.ValidationError as error:
        keys = ", ".join(DeviceSpec.__struct_fields__[1:])
        raise UsageError("--device", f"{query!r} is not a setting ({brief(error)})", f"Use {keys}") from error
