"""The predictors that have a name: the user's, and those in the package."""

import os
import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from edgemeter.predictor.file import SUFFIX
from edgemeter.records.errors import EdgemeterError, some
from edgemeter.records.files import StrPath, home
from edgemeter.records.hardware import known_hardware
from edgemeter.records.runtimes import facts_named
from edgemeter.records.setup import Setup

SHIPPED = Path(__file__).with_name("shipped")
PI5_ON_ONE_THREAD = SHIPPED / f"pi5-tflite-1thread{SUFFIX}"  # its simulated core, since no table has one thread

_LIST = "`edgemeter predictors WORD` searches them"
WEIGHS_OPS = "cortexA76cpu_tflite21_arm64"  # any predictor would do, to say which ops a model spends its time in


def store_folder() -> Path:
    return home() / "predictors"


def stored_paths() -> list[Path]:
    """The user's predictors, then those in the package. A user's takes the place of one with the same name."""
    own = sorted(store_folder().glob(f"*{SUFFIX}"))
    names = {path.name for path in own}
    return own + [path for path in sorted(SHIPPED.glob(f"*{SUFFIX}")) if path.name not in names]


def catalogue_paths() -> list[Path]:
    """Those of published tables that are named DEVICE-RUNTIME-UNIT. The rest are too old to start a calibration."""
    return sorted(set(SHIPPED.glob(f"*-*-*{SUFFIX}")) - {*simulated_paths(), PI5_ON_ONE_THREAD})


def simulated_paths() -> list[Path]:
    return sorted(SHIPPED.glob(f"cortex-a*{SUFFIX}"))


def _is_name(given: StrPath) -> bool:
    return len(Path(given).parts) == 1 and not Path(given).is_file()


def _has_wildcard(text: str) -> bool:
    return not set("*?[").isdisjoint(text)


def is_pattern(given: str) -> bool:
    return _is_name(given) and _has_wildcard(given)


def split_clock(given: StrPath) -> tuple[str, str]:
    """`NAME@1.8GHz` is a predictor at that clock. The second part is empty, or begins with the `@`."""
    text = os.fspath(given)
    match = re.fullmatch(r"(.+)(@[0-9][0-9a-z. ]*)", text, re.IGNORECASE)
    is_file = text.endswith(SUFFIX) or os.path.exists(text)
    return (match[1], match[2]) if match and not is_file else (text, "")


def locate(name_or_path: StrPath) -> Path:
    path = Path(split_clock(name_or_path)[0])
    if not _is_name(path):
        return path
    for folder in (store_folder(), SHIPPED):
        if (found := folder / f"{path.name}{SUFFIX}").is_file():
            return found
    stored = stored_paths()
    name = path.name.lower()
    if alike := next((each for each in stored if each.stem.lower() == name), None):
        return alike
    if path.suffix or path.exists():
        return path
    raise EdgemeterError(name_or_path, "no such predictor", _instead(name, stored))


def expand(names: Iterable[str]) -> list[Path]:
    """The file of each name, and of all that each pattern matches. A clock stays at its end."""
    found: list[Path] = []
    for given in names:
        name, clock = split_clock(given)
        if not is_pattern(name):
            found.append(Path(f"{locate(name)}{clock}"))
        elif matching := [path for path in stored_paths() if fnmatchcase(path.stem.lower(), name.lower())]:
            found += (path for each in matching if (path := Path(f"{each}{clock}")) not in found)
        else:
            raise EdgemeterError(name, "no predictor's name matches", _instead(name, stored_paths()))
    return found


def _terms(text: str) -> list[str]:
    """A number keeps the letters after it, so that the 4 of `4threads` is not that of `pi4`."""
    return re.findall("[a-z]+|[0-9]+[a-z]*", text.lower())


def device_part(name: str) -> str:
    """Of a name that is DEVICE-RUNTIME-UNIT. Any other is its own device."""
    return name.rsplit("-", 2)[0] if name.count("-") >= 2 else name


def matches(words: Sequence[str], name: str, setup: Setup) -> bool:
    """Whether each word is in the name, the setup or the record of the device."""
    runtime = facts_named(setup.runtime).also_called
    known = [name, setup.product, setup.device, setup.cpu, setup.system, setup.runtime, runtime, setup.delegate]
    if hardware := known_hardware().get(device_part(name)):
        known += hardware._replace(cores=None).names()  # a predictor's own cores are in its setup
    return has_words(" ".join(words), name, [each for each in known if each])


def has_words(text: str, name: str, known: Sequence[str]) -> bool:
    """A word may start a longer one, unless it is a small number. A number must follow the word that it followed."""
    spaced = "|".join(f" {' '.join(_terms(each))} " for each in known)

    def has(word: str) -> bool:
        if _has_wildcard(word):
            return fnmatchcase(name.lower(), word.lower())
        terms = _terms(word)
        is_whole = bool(terms) and terms[-1].isdigit() and len(terms[-1]) < 3
        return bool(terms) and f" {' '.join(terms)}{' ' * is_whole}" in spaced

    return all(map(has, re.split(r"\s+(?![0-9]+(?:\s|$))", text.strip()) if text.strip() else ()))


def nothing_matches(words: Sequence[str]) -> EdgemeterError:
    return EdgemeterError(" ".join(words), "no predictor matches", _instead("-".join(words).lower(), stored_paths()))


def _instead(name: str, stored: Sequence[Path]) -> str:
    from difflib import SequenceMatcher

    def likeness(other: str) -> float:
        """A device's name alone is as near as a whole name."""
        return max(SequenceMatcher(None, name[:80], each).ratio() for each in (other, device_part(other)))

    scores = {path.stem: likeness(path.stem.lower()) for path in stored}
    near = [each for each in sorted(scores, key=lambda each: -scores[each]) if scores[each] >= 0.6][:4]
    return f"Did you mean {some(near)}? {_LIST}" if near else f"Give a file, or one from `edgemeter build`; {_LIST}"
