"""Waiting for a hot device."""

import time

from edgemeter.devices.device import Device
from edgemeter.devices.state import State
from edgemeter.records.errors import notify

MAX_WAIT_S, PATIENCE_S, POLL_S = 300.0, 20.0, 2.0
_PHONE_C, _OTHER_C = 50.0, 70.0  # a board or a server idles warmer than a phone


def cool_down(device: Device) -> tuple[State, str | None]:
    """Wait while it is hot and still cooling. Returns its state then, and a warning if it is still hot."""
    limit = device.spec.cool_below_c or (_PHONE_C if device.spec.scheme.is_phone else _OTHER_C)
    state, started = device.state(), time.monotonic()
    lowest, fell_at = state.temperature_c or 0.0, started
    if lowest > limit:
        notify(f"{device.name} is at {lowest:.0f} °C; waiting for it to cool to {limit:g} °C")
    while (celsius := state.temperature_c or 0.0) > limit:
        now = time.monotonic()
        if celsius <= lowest - 0.5:
            lowest, fell_at = celsius, now
        if now - fell_at > PATIENCE_S or now - started > MAX_WAIT_S:
            return state, f"the device stayed at {celsius:.0f} °C, above {limit:g}; cool it, or raise its cool_below_c"
        time.sleep(POLL_S)
        state = device.state()
    return state, None
