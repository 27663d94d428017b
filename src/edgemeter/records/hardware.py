"""The devices of the catalogue, each as one record. The facts are in `hardware.tsv`, where `-` is unknown."""

import csv
from functools import cache
from pathlib import Path
from typing import NamedTuple

_UNITS = {"KB": 1 << 10, "MB": 1 << 20, "GB": 1 << 30}


class RuntimeOnUnit(NamedTuple):
    """A runtime, by its title, on a `cpu`, `gpu` or `npu`."""

    runtime: str
    unit: str


class Hardware(NamedTuple):
    name: str  # the DEVICE of its predictors' names
    product: str
    kind: str | None = None  # such as `Android phone` or `board`
    chip: str | None = None
    cores: str | None = None
    ram_bytes: int | None = None  # of the unit that was timed, or else the most that it is sold with
    flash_bytes: int | None = None  # of a microcontroller
    year: int | None = None
    also_called: str | None = None
    runs: tuple[RuntimeOnUnit, ...] = ()  # what models are usually shipped on, whether or not the catalogue has it

    def names(self) -> list[str]:
        """All that a search finds it by."""
        known = self.name, self.product, self.kind, self.chip, self.cores, *(self.also_called or "").split(", ")
        return [each for each in known if each]


@cache
def known_hardware() -> dict[str, Hardware]:
    with Path(__file__).with_name("hardware.tsv").open(encoding="utf-8", newline="") as file:
        return {row["name"]: _record(row) for row in csv.DictReader(file, delimiter="\t")}


def _record(row: dict[str, str]) -> Hardware:
    known = {column: cell for column, cell in row.items() if cell != "-"}
    return Hardware(
        name=row["name"],
        product=row["product"],
        kind=known.get("kind"),
        chip=known.get("chip"),
        cores=known.get("cores"),
        ram_bytes=_bytes(known.get("ram")),
        flash_bytes=_bytes(known.get("flash")),
        year=int(known["year"]) if "year" in known else None,
        also_called=known.get("also_called"),
        runs=tuple(RuntimeOnUnit(*each.split("/")) for each in row["runs"].split(", ")),
    )


def _bytes(cell: str | None) -> int | None:
    """As in `640 KB`."""
    if cell is None:
        return None
    number, unit = cell.split()
    return round(float(number) * _UNITS[unit])


def hardware_named(name: str) -> Hardware:
    """A device with no record has only its name."""
    return known_hardware().get(name) or Hardware(name, name)
