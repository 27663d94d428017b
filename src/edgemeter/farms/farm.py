"""Several devices at once: a thread for each, which works through an actor of its own where there is Ray."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from queue import Empty, SimpleQueue
from typing import Any

from edgemeter.devices.device import Device
from edgemeter.devices.spec import name_of
from edgemeter.records.errors import EdgemeterError, LinkError, UsageError, brief, notify
from edgemeter.records.results.measurement import Interrupted

Task = tuple[Any, ...]  # a function, then what it takes after the device's address


class Farm:
    def __init__(self, calls: dict[str, Callable[..., Any]]) -> None:
        self._calls = calls
        self.lost: dict[str, EdgemeterError] = {}

    @property
    def devices(self) -> list[str]:
        """Those that still answer."""
        return [device for device in self._calls if device not in self.lost]

    def each(self, task: Callable[[str], Task], tick: Callable[[], None] = lambda: None) -> dict[str, Any]:
        """Do a task on every device. One that is lost has no result."""
        waiting = {device: (device, task(device)) for device in self.devices}
        return dict(self._run(lambda device: waiting.pop(device, None), None, tick))

    def share(self, tasks: Sequence[Task], tick: Callable[[int], None]) -> list[Any]:
        """Do each task once, on whichever device is free. If all are lost, the rest give the last one's error."""
        waiting = list(range(len(tasks)))[::-1]
        done: dict[int, Any] = {}

        def take(_: str) -> tuple[int, Task] | None:
            return (waiting[-1], tasks[waiting.pop()]) if waiting else None

        try:
            for index, result in self._run(take, waiting.append, lambda: tick(len(done))):
                done[index] = result
        except KeyboardInterrupt:
            raise Interrupted(done.values()) from None
        return [done[index] if index in done else [*self.lost.values()][-1] for index in range(len(tasks))]

    def _run(
        self,
        take: Callable[[str], tuple[Any, Task] | None],
        give_back: Callable[[Any], None] | None,
        tick: Callable[[], None],
    ) -> Iterator[tuple[Any, Any]]:
        """Only this thread hands out work, so no task is ever in two places."""
        replies: SimpleQueue[tuple[str, Any, Any, BaseException | None]] = SimpleQueue()
        busy: set[str] = set()

        def work(device: str, key: Any, task: Task) -> None:
            try:
                replies.put((device, key, self._calls[device](*task), None))
            except BaseException as error:
                replies.put((device, key, None, error))

        while True:
            for device in self.devices:
                if device not in busy and (job := take(device)):
                    busy.add(device)
                    threading.Thread(target=work, args=(device, *job), daemon=True).start()
            if not busy:
                return
            tick()
            try:
                device, key, result, error = replies.get(timeout=0.5)
            except Empty:
                continue
            busy.remove(device)
            if error is None:
                yield key, result
            elif isinstance(error, EdgemeterError) and is_about(error, device):
                self.lost[device] = error
                notify(
                    f"{name_of(device)} is lost ({error.cause})"
                    + ("; its work moves to the others" if self.devices else "")
                )
                if give_back:
                    give_back(key)
            else:
                raise error


def is_about(error: EdgemeterError, device: str) -> bool:
    """Whether the device is at fault, and not the work or the options."""
    return isinstance(error, LinkError) or (error.subject == name_of(device) and not isinstance(error, UsageError))


def device_list(device: str | Sequence[str]) -> list[str]:
    devices = [device] if isinstance(device, str) else list(device) or ["local"]
    if len(set(devices)) < len(devices):
        raise UsageError("--device", "one device is named twice", "Name each once")
    return devices


class _Station:
    """What an actor is."""

    def __init__(self, folder: str) -> None:
        if os.path.isdir(folder):
            os.chdir(folder)

    def call(self, function: Callable[..., Any], *arguments: Any) -> tuple[Any, EdgemeterError | None]:
        try:
            return function(*arguments), None
        except EdgemeterError as error:
            return None, error


@contextmanager
def open_farm(devices: Sequence[str], ray_address: str | None) -> Iterator[Farm]:
    def here(device: str) -> Callable[..., Any]:
        Device(device)  # a wrong address is refused before any work starts
        return lambda function, *arguments: function(device, *arguments)

    def by_actor(device: str) -> Callable[..., Any]:
        actor = ray.remote(num_cpus=0, scheduling_strategy="SPREAD")(_Station).remote(os.getcwd())
        stack.callback(ray.kill, actor)

        def call(function: Callable[..., Any], *arguments: Any) -> Any:
            try:
                result, error = ray.get(actor.call.remote(function, device, *arguments))
            except ray.exceptions.RayError as failure:
                raise LinkError(
                    name_of(device), f"its Ray worker failed: {brief(failure, 120)}", "Check `ray status`"
                ) from failure
            if error:
                raise error
            return result

        return call

    with ExitStack() as stack:
        if ray_address is not None:
            from edgemeter.farms.clusters import joined

            ray = stack.enter_context(joined(ray_address))
        yield Farm({device: (here if ray_address is None else by_actor)(device) for device in devices})
