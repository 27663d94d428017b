"""Recordings: one CPU's journals, and its timings of real models, from which any later fit can be judged.

A recording is a folder of xz files. `RUNTIME-BUILD.predictor.journal` is a build's journal, and `RUNTIME-SET.json` has
the measurements of one set of models. Those for two threads have `.2threads` before their ending.
A CPU whose folder is full gets another, named `CPU.PART`.
"""

import lzma
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import judged
from msgspec.structs import replace

import edgemeter
from edgemeter.records.documents import encode_json
from edgemeter.records.durations import seconds
from edgemeter.records.quantities import MB
from edgemeter.training.fit.journal_fit import fit_costs
from edgemeter.training.fit.recorded import in_machine_units, pooled
from edgemeter.training.journal import Journal

KEPT = Path(__file__).with_name("recordings")
OTHERS = judged.SHARED.with_name("recordings")
MAX_MB = 8
LONG, SHORT = "10m", "1m"
_RUNS = ("warmup_ms", "samples_ms", "burst_lengths", "burst_yardsticks_ms")


class Recording(NamedTuple):
    folder: Path

    @property
    def cpu(self):
        return self.folder.name.partition(".")[0]

    @property
    def name(self):
        return self.folder.name + " (../shared)" * (self.folder.parent == OTHERS)

    def journal_file(self, runtime, build, threads=1):
        return self.folder / f"{runtime}-{build}.predictor{_of_threads(threads)}.journal.xz"

    def timings_file(self, runtime, models, threads=1):
        return self.folder / f"{runtime}-{models}{_of_threads(threads)}.json.xz"

    def builds(self, runtime):
        """Their budgets, the shortest first."""
        names = (path.name.split(".")[0] for path in self.folder.glob(f"{runtime}-*.predictor.journal.xz"))
        return sorted((name.removeprefix(f"{runtime}-") for name in names), key=lambda name: seconds(name, ""))

    def journal(self, runtime, build, threads=1):
        """Its header and its samples. None if it was not recorded."""
        return _unpacked(self.journal_file(runtime, build, threads), _read_journal)

    def timings(self, runtime, models, threads=1):
        """By the name of each model's file."""
        found = _unpacked(self.timings_file(runtime, models, threads), edgemeter.Measurement.load)
        return {Path(measurement.model).name: measurement for measurement in found or ()}

    def keep_journal(self, source, runtime, build, threads=1):
        self._keep(self.journal_file(runtime, build, threads), source.read_bytes())

    def keep_timings(self, measurements, runtime, models, threads=1):
        """Without their single runs, or any path of this machine."""
        brief = (replace(each, model=Path(each.model).name, **dict.fromkeys(_RUNS, ())) for each in measurements)
        lines = "".join(encode_json(each.to_dict()) + "\n" for each in brief)
        self._keep(self.timings_file(runtime, models, threads), lines.encode())

    def _keep(self, path, data):
        packed = lzma.compress(data)
        self.folder.mkdir(parents=True, exist_ok=True)
        if len(packed) + sum(each.stat().st_size for each in self.folder.iterdir()) > MAX_MB * MB:
            sys.exit(f"{path.name} would take {self.folder} past {MAX_MB} MB.")
        path.write_bytes(packed)


def _of_threads(threads):
    return f".{threads}threads" if threads > 1 else ""


def _read_journal(path):
    with Journal(path) as journal:
        return journal.header, journal.samples


def _unpacked(path, read):
    if not path.exists():
        return None
    with tempfile.TemporaryDirectory() as folder:
        (plain := Path(folder, path.stem)).write_bytes(lzma.decompress(path.read_bytes()))
        return read(plain)


def every_recording():
    return [Recording(folder) for root in (KEPT, OTHERS) for folder in sorted(root.glob("*")) if folder.is_dir()]


def taught_by(runtime, recordings):
    """For each recording: the costs that its longest build alone shows, in its Machine's units."""
    longest = {recording: builds[-1] for recording in recordings if (builds := recording.builds(runtime))}
    return {each: in_machine_units(*fit_costs(each.journal(runtime, build)[1])) for each, build in longest.items()}


def prior_from(taught, without=None):
    """Each CPU counts once, however often it was recorded."""
    cpus = {recording.cpu for recording in taught} - {without}
    return pooled([pooled([costs for each, costs in taught.items() if each.cpu == cpu]) for cpu in sorted(cpus)])
