"""One model on several devices, as text."""

from collections import Counter
from collections.abc import Sequence

from edgemeter.predictor.prediction import Prediction
from edgemeter.records.durations import ms
from edgemeter.records.errors import printable, some
from edgemeter.records.hardware import Hardware
from edgemeter.records.quantities import ENERGY, megabytes
from edgemeter.reports.terminal import table
from edgemeter.reports.views import Table, total

Answer = tuple[Hardware, Sequence[Prediction], Sequence[str]]  # with the best prediction first, and the gaps

_MOST_IN_FULL = 6  # devices. Past that, each has only its best unit
VERDICTS = {"fits": "fits", "close": "too close to call", "unproven": "unproven", "over": "over the budget"}


def device_lines(model: str, answers: Sequence[Answer]) -> list[str]:
    answered = [each for each in answers if each[1]]
    first = answered[0][1][0]
    sizes = "".join(f", {name}={size}" for name, size in first.dims.items())
    lines = [f"{model}{sizes}: {_summary([own[0] for _, own, _ in answered])}"]
    if len(answered) > _MOST_IN_FULL:
        lines += _rows([own[0] for _, own, _ in answered])
        if partial := [hardware.name for hardware, _, gaps in answered if gaps]:
            lines.append(f"  {some(partial, 3)} have a unit or a runtime that is not here; ask for one to see which")
    else:
        header, *rows = _rows([each for _, own, _ in answered for each in own])
        for hardware, own, gaps in answered:
            lines += ["", _title(hardware), header, *rows[: len(own)], *(f"  {gap}" for gap in gaps)]
            lines += [f"  to check it: {own[0].check_command}"] if own[0].check_command else []
            del rows[: len(own)]
    if others := [hardware.name for hardware, own, _ in answers if not own]:
        lines.append(f"No predictor runs this model on {some(others, 8)}")
    return list(map(printable, lines))


def _summary(best: Sequence[Prediction]) -> str:
    first = best[0]
    if len(best) == 1:
        time = f"{total(first)} on {first.predictor}"
        return ", ".join(filter(None, (VERDICTS.get(first.verdict or ""), time, _pace(first))))
    if not first.verdict:
        return f"fastest on {first.device}, in {total(first)}"
    counts = Counter(each.verdict for each in best)
    others = [f"{VERDICTS[verdict]} on {count}" for verdict, count in counts.items() if verdict and verdict != "fits"]
    return ", ".join([f"fits on {counts['fits']} of {len(best)} devices", *others])


def _pace(found: Prediction) -> str:
    """Of speech or a reply, whose whole time says little."""
    if found.real_time_factor:
        return f"a real-time factor of {found.real_time_factor:.3g}"
    return f"{found.decode_tokens_per_s:,.1f} tokens/s" if found.decode_tokens_per_s else ""


def _title(hardware: Hardware) -> str:
    return f"{hardware.product} ({facts})" if (facts := facts_of(hardware)) else hardware.product


def facts_of(hardware: Hardware) -> str:
    ram = hardware.ram_bytes and f"up to {_capacity(hardware.ram_bytes)} of RAM"
    flash = hardware.flash_bytes and f"{_capacity(hardware.flash_bytes)} of flash"
    return ", ".join(str(each) for each in (hardware.chip, ram, flash, hardware.year) if each)


def _capacity(size: int) -> str:
    return f"{size / 2**30:g} GB" if size >= 2**30 else megabytes(size / 2**20)


def _rows(predictions: Sequence[Prediction]) -> list[str]:
    """With a header."""
    shown = units_table(predictions)
    return table([shown.columns, *shown.rows], shown.align)


def units_table(predictions: Sequence[Prediction]) -> Table:
    """A column that none has is left out."""
    rows = [_cells(each) for each in predictions]
    columns = [name for name in rows[0] if any(row[name] for row in rows)]
    align = "".join("<" if name in ("predictor", "budget") else ">" for name in columns)
    return Table("Each unit and runtime", columns, [[row[name] for name in columns] for row in rows], align)


def _cells(found: Prediction) -> dict[str, str]:
    return {
        "predictor": found.predictor,
        "latency": total(found),
        "90% interval": f"{ms(found.low_ms)} to {ms(found.high_ms)}",
        "fps": f"{found.fps:,.1f}" if found.fps and not found.real_time_factor else "",
        "tokens/s": f"{found.decode_tokens_per_s:,.1f}" if found.decode_tokens_per_s else "",
        "real-time factor": f"{found.real_time_factor:.3g}" if found.real_time_factor else "",
        "memory": megabytes(found.memory_mb) if found.memory_mb else "",
        "energy": ENERGY.shown(found.energy_mj) if found.energy_mj else "",
        "budget": VERDICTS.get(found.verdict or "", ""),
    }
