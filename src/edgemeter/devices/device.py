"""A device for the length of one run: connected, locked, and with its clock and files looked after."""

import contextlib
import hashlib
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from pkgutil import resolve_name
from shlex import quote
from typing import TypeVar

from edgemeter.devices import clock, local
from edgemeter.devices.cpus import choose_cpus
from edgemeter.devices.facts import Facts, read_facts
from edgemeter.devices.guard import CLOCK, RUN, Busy, Guard
from edgemeter.devices.spec import DeviceSpec, find_device, name_of
from edgemeter.devices.state import Policy, State, read_state
from edgemeter.devices.transport import Files, NoSpace, Transport, files_of, last_line
from edgemeter.records.errors import EdgemeterError, LinkError, UsageError, notify
from edgemeter.records.files import home, sha256
from edgemeter.records.quantities import MB
from edgemeter.records.setup import Setup

T = TypeVar("T")

DEFAULT_TIMEOUT_S = 120.0
MAX_DROPS = 3  # in a row, with no progress between them
RECONNECT_PAUSES_S = (0.5, 1, 2, 4, 8, 15, 15, 15)


class Device:
    """This machine can be read, and can run a worker, without being reserved."""

    def __init__(self, name: str = "local", spec: DeviceSpec | None = None) -> None:
        self.name, self.spec = name_of(name), spec or find_device(name)
        self.transport: Transport = resolve_name(self.spec.scheme.transport)(self.name, self.spec)
        self.is_local = isinstance(self.transport, local.Local)
        self.is_simulated = bool(self.spec.scheme.simulator)  # then this machine's own state says nothing of it
        self.warnings: list[str] = []
        self._guard: Guard | None = None
        self._pushed: set[str] = set()
        self._copies: dict[str, str] = {}  # the folder on the device, by the path of a file here
        self._pinned: tuple[Sequence[int] | None, int | str] | None = None
        self._wait_s = 0.0
        self.timeout_s = DEFAULT_TIMEOUT_S  # for a step that starts Python or a runtime

    @cached_property
    def facts(self) -> Facts:
        return read_facts(self.transport)

    @property
    def is_android(self) -> bool:
        return (self.facts.system or "").startswith("Android")

    @cached_property
    def folder(self) -> str:
        """edgemeter's own, for the lock and the pushed files. It is never the folder that the user named."""
        name = f"edgemeter-work-{self.facts.uid}"
        if self.is_local and not self.spec.folder:  # one lock for each store of predictors
            name += "-" + hashlib.sha256(os.fsencode(home().resolve())).hexdigest()[:8]
        return f"{self.expanded(self.spec.folder or self.facts.temporary_folder).rstrip('/')}/{name}"

    def expanded(self, path: str) -> str:
        """With the device's home for a leading `~`."""
        return self.facts.home + path[1:] if path.partition("/")[0] == "~" and self.facts.home else path

    def state(self) -> State:
        if self.is_simulated:
            return State()
        return read_state(self.transport, self.spec.sysfs, android=self.is_android, pi="vcgencmd" in self.facts.tools)

    def setup(self, cpus: tuple[int, ...] | None, state: State | None = None) -> Setup:
        """The device's half of a Setup. The frequency is known only when the cores share one fixed clock."""
        if self.is_simulated:
            return Setup(device=self.name)
        facts, state = self.facts, state or self.state()
        policies = state.of(cpus or facts.allowed_cpus)
        clocks = {policy.fixed_khz for policy in policies}
        return Setup(
            device=self.name,
            cpu=facts.cpu,
            system=facts.system,
            cpus=cpus,
            governor=",".join(dict.fromkeys(filter(None, (policy.governor for policy in policies)))) or None,
            frequency_khz=clocks.pop() if len(clocks) == 1 else None,
            product=facts.product,
            device_abi=facts.abi,
            clusters=state.clusters or None,
            ram_bytes=facts.ram_bytes,
            storage_bytes=facts.storage_bytes,
            temperature_c=state.temperature_c,
            root=True if facts.uid == 0 or self.__dict__.get("root_prefix") else None,
        )

    def choose_cpus(self, cpus: str | Iterable[int]) -> tuple[int, ...]:
        if self.is_simulated:
            raise UsageError("--cpus", f"{self.name} is a single core", "Leave the option out")
        if not (self.facts.system == "Linux" or self.is_android):
            raise UsageError("--cpus", f"{self.facts.system} cannot pin a process to cores", "Leave the option out")
        return choose_cpus(cpus, self.facts.allowed_cpus, self.state().clusters)

    @cached_property
    def root_prefix(self) -> str | None:
        """Asking may raise a prompt on a rooted phone, so only what needs root asks."""
        if self.facts.uid is None:  # Windows
            return None
        return "sh -c" if self.facts.uid == 0 else clock.root_prefix(self.transport, android=self.is_android)

    @contextlib.contextmanager
    def connected(self) -> Iterator["Device"]:
        try:
            self.transport.open()
            yield self
        finally:
            self.unlock()
            self.transport.close()

    def lock(self, wait_s: float) -> None:
        """Wait up to `wait_s` for other runs to end. This also undoes what an earlier run left behind."""
        if self.is_simulated or (self.is_local and not local.HAS_SHELL):
            return
        around = self.expanded(self.spec.folder or "").rstrip("/")
        self._guard, self._wait_s = self._guard or Guard(self.transport, self.folder, around), wait_s
        self._pushed.clear()
        self._copies.clear()
        deadline, told = time.monotonic() + wait_s, False
        while True:
            try:
                left_pinned = self._guard.acquire()
                break
            except Busy as busy:
                if time.monotonic() + 0.5 > deadline:
                    raise
                if not told:
                    notify(f"{self.name}: {busy.cause}; waiting up to {wait_s:g} s")
                told = True
                time.sleep(0.5)
        restored = self._restore_clock() if left_pinned else []
        if left_pinned and not restored:
            self.warnings.append(
                "an earlier run left the clock pinned, and it could not be restored; "
                f"reboot the device, then delete {self.folder}/{CLOCK} on it"
            )
        elif left_pinned and not self._pinned:
            notify(
                f"{self.name}: an earlier run had left the clock pinned, and it is now restored: {clock.told(restored)}"
            )

    def _restore_clock(self) -> clock.Settings:
        """From the settings that an earlier run stored on the device. Returns them, or nothing if it failed."""
        path = quote(f"{self.folder}/{CLOCK}")
        settings = clock.parse_settings(self.spec.sysfs, self.transport.run(f"cat {path}").output)
        if not settings or not (prefix := self._prefix_to_write(settings[0][0])):
            return []
        status, _ = self.transport.run(f"{prefix} {quote(clock.restore_script(settings))} && rm -f {path}")
        return [] if status else settings

    def _prefix_to_write(self, path: str) -> str | None:
        return "sh -c" if self.transport.run(f"[ -w {quote(path)} ]").status == 0 else self.root_prefix

    def unlock(self) -> None:
        if self._guard:
            self._guard.release()

    def tracked(self, key: str, then: str = 'exec "$@"') -> str:
        """Words to put before a command, so that its process ends with the run. `then` is a script that starts it."""
        return self._guard.tracked(key, then) if self._guard and self._guard.held else f"sh -c {quote(then)} sh"

    def end(self, key: str) -> None:
        """End a tracked process now. If the link is down, the next contact does it."""
        with contextlib.suppress(EdgemeterError):
            if self._guard and self._guard.held:
                self._guard.end(key)

    def check_link(self) -> None:
        """Raises LinkError unless the device answers and is still ours."""
        if not self.is_local:
            self.transport.run("true")
            if self._guard and not self._guard.held:
                raise LinkError(self.name, "the link dropped", "Check the connection")

    def retrying(self, work: Callable[[], T], progress: Callable[[], object] = int) -> T:
        """Do `work`, again after each dropped link. The count of drops starts anew when `progress` changes."""
        drops, reached = 0, progress()
        while True:
            try:
                return work()
            except LinkError as error:
                drops, reached = (drops if progress() == reached else 0) + 1, progress()
                if drops > MAX_DROPS:
                    raise
                notify(f"{self.name}: {error.cause}; connecting again")
                self._reconnect()

    def _reconnect(self) -> None:
        for attempt, pause_s in enumerate(RECONNECT_PAUSES_S, 1):
            time.sleep(pause_s)
            try:
                self.transport.open()
                self.lock(self._wait_s)
                if self._pinned:
                    self.pin(*self._pinned)
                return
            except LinkError as error:
                if attempt == len(RECONNECT_PAUSES_S):
                    raise EdgemeterError(self.name, f"{error.cause}, in {attempt} tries", error.fix) from error

    def check_taskset(self) -> None:
        if "taskset" not in self.facts.tools:
            cause = "it has no taskset, which pins a program to cores"
            raise EdgemeterError(self.name, cause, "Install util-linux there, or leave out --cpus")

    def prefix_to_pin(self, policies: Sequence[Policy]) -> str:
        """The command that runs a script with the right to set these clocks."""
        if not policies:
            raise EdgemeterError(self.name, "it has no cpufreq, so its clock cannot be set", "Leave out --frequency")
        if not (prefix := self._prefix_to_write(f"{self.spec.sysfs}/{policies[0].path}/scaling_governor")):
            fix = f"{self.spec.scheme.get_root}, or leave out --frequency"
            raise EdgemeterError(self.name, "setting the clock needs root", fix)
        return prefix

    def pin(self, cpus: Sequence[int] | None, frequency: int | str) -> None:
        """The way back is stored on the device before anything changes."""
        sysfs, first = self.spec.sysfs, self.state()
        prefix = self.prefix_to_pin(policies := first.of(cpus))
        wanted = {policy.path: clock.choose_khz(self.name, policy, frequency) for policy in policies}
        time.sleep(clock.BOOST_S)
        self._store_clock(prefix, settings := clock.way_back(sysfs, [first, self.state()], cpus))
        is_first, self._pinned = not self._pinned, (cpus, frequency)
        forth = " && ".join(clock.pin_script(sysfs, policy, wanted[policy.path]) for policy in policies)
        output = self.transport.run(f"{prefix} {quote(forth)}").output
        for policy in self.state().of(cpus):
            if policy.fixed_khz != wanted.get(policy.path):
                got = f"{policy.fixed_khz / 1000:g} MHz" if policy.fixed_khz else f"the {policy.governor} governor"
                cause = f"core {policy.cpus[0]} stayed at {got} ({last_line(output) or 'something else sets it'})"
                raise EdgemeterError(self.name, cause, "Let it cool, or stop its thermal or performance service")
        if is_first:
            notify(f"{self.name}: the clock is pinned, and at the end goes back to {clock.told(settings)}")

    def _store_clock(self, prefix: str, settings: clock.Settings) -> None:
        """The lock's shell restores them when the run ends. The file is for the next run, if that shell is killed."""
        assert self._guard
        path = quote(f"{self.folder}/{CLOCK}")
        undo = f"{prefix} {quote(clock.restore_script(settings))}"
        if self.transport.run(f"[ -f {path} ]").status:  # else it holds older settings, which are still to be restored
            self._guard.on_release(f"{undo} && rm -f {CLOCK}")
            self.transport.check(f"echo {quote(clock.format_settings(settings))} > {path}", "store the clock")
        elif not self._pinned:
            self._guard.on_release(undo)

    def put(self, files: Files, key: str) -> str:
        """Push `files` unless those with this `key` are there already. Returns their folder, which goes at the end."""
        folder = f"{self.folder}/{RUN}/{key}"
        if key not in self._pushed:
            # Not `mkdir -p`: if this run is killed meanwhile, that would bring the folder back without its mark.
            self.transport.check(f"[ -d {quote(folder)} ] || mkdir {quote(folder)}", "make a folder")
            try:
                self.transport.push(files, folder)
            except EdgemeterError:
                self.discard(folder)  # half a file would keep the disk full
                raise
            self._pushed.add(key)
        return folder

    def put_file(self, path: str, name: str, beside: Sequence[str] = ()) -> str:
        """Where the device finds a local file, and those `beside` it. `name` replaces a name that is not ours."""
        files = files_of(path, name, beside)
        digests = "".join(key + sha256(source) for key, source in files.items())
        try:
            folder = self.put(files, hashlib.sha256(digests.encode()).hexdigest()[:20])
        except NoSpace as error:
            size = sum(file.stat().st_size for file in files.values())
            raise NoSpace(path, f"{self.name} has no space left for its {size / MB:.3g} MB", error.fix) from error
        self._copies[os.path.abspath(path)] = folder
        return f"{folder}/{name}"

    def discard_files(self, paths: Iterable[str]) -> None:
        """Remove the copies that `put_file` made of these absolute paths, but for those that another path shares."""
        for folder in {self._copies.pop(path) for path in paths if path in self._copies} - {*self._copies.values()}:
            self.discard(folder)

    def discard(self, folder: str) -> None:
        self._pushed.discard(folder.rpartition("/")[2])
        self.transport.run(f"rm -rf {quote(folder)}")
