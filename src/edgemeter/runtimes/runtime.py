"""The record of a runtime that edgemeter can drive."""

import re
from dataclasses import dataclass

from edgemeter.formats.catalog import is_for_language
from edgemeter.records.errors import UsageError

SMALL_ABIS = "arm32", "x86", "riscv32", "riscv64"


@dataclass(frozen=True, slots=True, kw_only=True)
class Runtime:
    """It has a `worker` that holds it in a child process, or a `driver` of its own, or both."""

    name: str
    formats: tuple[str, ...]  # probes are written in the first
    delegates: tuple[str, ...] = ("none",)
    default_delegate: str | None = "none"  # None: whatever the runtime does unasked
    joins_delegates: bool = False  # several may be given, with commas

    worker: str | None = None  # a module with a `Model` class, as `LoadedModel` in child/worker.py describes it
    package: str | None = None  # that the worker needs, as pip names it
    module: str | None = None  # that the package provides
    extra: str | None = None  # edgemeter's, that installs the package
    worker_delegate: str | None = None  # when none is named, and the worker has to name one
    worker_sets_threads: bool = True
    read_profile: str | None = None  # "module:function", for a worker whose profile is text
    settling_runs: int = 0  # after the caches are refilled, until a short model stops getting faster
    rules: tuple[str, ...] | None = None  # of one that runs a file's ops as they are. None: a build finds them out
    runs_on_zeros: bool = False  # when the model has no file of weights beside it
    tuned_delegate: str | None = None  # of a compiler: the one that uses tuning records. What it compiles is checked
    lacks_builds: tuple[str, ...] = ()  # for these ABIs, and for "Intel Macs"

    driver: str | None = None  # "module:Class", a `Driver`
    program: str | None = None  # the file's name of the benchmark program that the driver starts
    is_estimate: bool = False  # the driver gives a compiler's figures, and no device runs the model
    where_to_get: str = "Install it there"

    def __post_init__(self) -> None:
        has_worker = all((self.worker, self.package, self.module))
        if bool(self.package) != has_worker or (not self.driver and (self.program or not has_worker)):
            raise ValueError("a runtime needs a driver, or a worker, a package and a module")

    @property
    def format(self) -> str:
        return self.formats[0]

    @property
    def times_replies(self) -> bool:
        """Whether it is given counts of tokens, and not a model's inputs."""
        return is_for_language(self.format)

    def delegate_named(self, name: str | None) -> str | None:
        """`name` as the runtime spells it."""
        if name is None:
            return self.default_delegate
        if "external:PATH" in self.delegates and re.fullmatch(r"external:.+|.+\.so(\.[0-9.]+)?(\?.*)?", name):
            return "external:" + name.removeprefix("external:")
        spellings = {delegate.lower(): delegate for delegate in self.delegates}
        parts = name.lower().replace(" ", "").split(",")
        if (len(parts) > 1 and not self.joins_delegates) or not spellings.keys() >= set(parts):
            fix = f"Use {' or '.join(self.delegates)}"
            raise UsageError("--delegate", f"{self.name} has no delegate {name!r}", fix)
        return ",".join(spellings[part] for part in parts)
