"""A small fixed model, timed beside every burst.

Neighbours on a shared core, heat and clock changes slow it as they slow the model, so its reading says
whether a burst was disturbed, and how far the device has drifted between two days. Stored predictors
hold its time: it must never change.
"""

from functools import cache

from edgemeter.formats.reading import read_bytes
from edgemeter.formats.writing import new_builder, write_model
from edgemeter.records.errors import RunError
from edgemeter.records.quantities import MB
from edgemeter.runtimes.child.worker import YARDSTICK
from edgemeter.runtimes.driver import ModelFile
from edgemeter.runtimes.session import Session
from edgemeter.runtimes.target import Target

QUIET_MARGIN = 1.15  # a reading this close to the best ones means an undisturbed device
_GAUGE_BYTES, _GAUGE_SHARE = 32 * MB, 128  # the memory gauge's buffer, and at most one part in so many of the RAM


@cache
def yardstick_model(model_format: str) -> ModelFile:
    net = new_builder(model_format)
    x = net.activation(net.conv(net.input(net.image(16, (18, 18))), 32, 3), "relu")
    x = net.activation(net.depthwise(net.conv(x, 64)), "relu")
    net.conv(x, 32)
    data = write_model(net)
    return ModelFile(read_bytes("the yardstick model", data), data)


def open_session(target: Target) -> Session:
    """A session with the yardstick loaded and warm. It runs on one thread, so that it leaves none spinning."""
    session = Session(target)
    try:
        model = yardstick_model(target.runtime.format)
        before = session.call(model.graph.name, "memory")
        if target.threads > 1:  # a runtime may take fewer than it is given
            session.load(YARDSTICK, model.graph, model.data)
            session.read_back(YARDSTICK)
        session.load(YARDSTICK, model.graph, model.data, threads=1)
        if target.threads == 1:
            session.read_back(YARDSTICK)
        session.call(model.graph.name, "time", key=YARDSTICK, runs=20, timeout_s=60)
        if before and (after := session.call(model.graph.name, "memory")):
            session.runtime_mb = max(after[0] - before[0], 0)
        room_bytes = (target.device.facts.ram_bytes or 0) // _GAUGE_SHARE or _GAUGE_BYTES
        session.call(model.graph.name, "start_memory_gauge", size_bytes=min(room_bytes, _GAUGE_BYTES))
    except BaseException as error:
        session.close()
        if isinstance(error, RunError):
            cause = f"even a small test model fails on this setup: {error.cause}"
            fix = "Install the delegate's driver, or choose another --delegate"
            raise RunError(target.device.name, cause, fix) from error
        raise
    return session
