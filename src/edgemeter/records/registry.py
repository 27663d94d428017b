"""Formats, runtimes, transports and log parsers by name: edgemeter's own, and those that installed packages add."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

import msgspec

from edgemeter.records.errors import EdgemeterError, UsageError, brief

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint


class Named(Protocol):
    @property
    def name(self) -> str: ...


T = TypeVar("T", bound=Named)


class Plugin(msgspec.Struct, frozen=True):
    """A format, a runtime, a transport or a log parser, and the package that provides it."""

    kind: str
    name: str
    package: str | None
    error: str | None = None  # why it cannot be used

    def to_dict(self) -> dict[str, Any]:
        """The JSON object that `plugins --json` prints."""
        return dict(msgspec.to_builtins(self))


class Registry(Generic[T]):
    """Entry points take time to find, so they are looked at only once no built-in record will do."""

    def __init__(self, kind: str, record: type[T], builtin: Iterable[T]) -> None:
        self.kind, self._record = kind, record
        self.builtin = {each.name: each for each in builtin}

    def get(self, name: str) -> T | None:
        if name in self.builtin:
            return self.builtin[name]
        return next((self._load(point) for point in self._points if point.name == name), None)

    def __getitem__(self, name: str) -> T:
        if found := self.get(name):
            return found
        fix = f"Use {', '.join(each.name for each in self)}, or install its plug-in"
        raise UsageError(f"--{self.kind}", f"no {self.kind} is called {name!r}", fix)

    def __iter__(self) -> Iterator[T]:
        yield from self.builtin.values()
        yield from self.added

    @cached_property
    def added(self) -> list[T]:
        """The plug-ins that load. A broken one is an error only where it is named, and in `listing`."""
        found = []
        for point in self._points:
            with suppress(EdgemeterError):
                found.append(self._load(point))
        return found

    def listing(self) -> list[Plugin]:
        found = [Plugin(self.kind, name, "edgemeter") for name in self.builtin]
        for point in self._points:
            try:
                self._load(point)
                found.append(Plugin(self.kind, point.name, _package(point)))
            except EdgemeterError as error:
                found.append(Plugin(self.kind, point.name, _package(point), str(error)))
        return found

    @cached_property
    def _points(self) -> list["EntryPoint"]:
        from importlib.metadata import entry_points

        return sorted(entry_points(group=f"edgemeter.{self.kind}s"), key=lambda point: (point.name, point.value))

    def _load(self, point: "EntryPoint") -> T:
        subject, fix = f"the {self.kind} {point.name}", f"Upgrade or uninstall {_package(point) or 'its package'}"
        rivals = [_package(each) for each in self._points if each.name == point.name and each is not point]
        if rivals or point.name in self.builtin:
            raise EdgemeterError(subject, f"{rivals[0] if rivals else 'edgemeter'} has one of that name too", fix)
        try:
            found = point.load()
        except (Exception, SystemExit) as error:  # importing a package can raise anything, or try to exit
            cause = f"its plug-in does not load ({type(error).__name__}: {brief(error, 120)})"
            raise EdgemeterError(subject, cause, fix) from error
        if not isinstance(found, self._record) or found.name != point.name:
            raise EdgemeterError(subject, f"{point.value} is not a {self._record.__name__} of that name", fix)
        return found


def records_in(place: str, modules: str) -> Iterator[Any]:
    """Our own records, named as an entry point names a plug-in's: `place` with each of `modules` in it."""
    return (resolve_name(place.format(module)) for module in modules.split())


def _package(point: "EntryPoint") -> str | None:
    return point.dist.name if point.dist else None
