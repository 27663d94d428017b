"""What `devices` says about one device."""

from typing import Any

import msgspec

from edgemeter.records.setup import Setup


class Ability(msgspec.Struct, frozen=True):
    """Something that was tried on a device. Where it does not work, `cause` says why and `fix` what to do."""

    name: str
    works: bool
    cause: str | None = None
    fix: str | None = None


class DeviceReport(msgspec.Struct, frozen=True):
    """`setup` is None for a device that was listed but not contacted."""

    name: str
    address: str
    setup: Setup | None
    warnings: tuple[str, ...] = ()
    checks: tuple[Ability, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """The JSON object that `devices --json` prints."""
        return dict(msgspec.to_builtins(self))
