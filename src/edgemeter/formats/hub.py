"""Names of models, and the files of those that are on Hugging Face or in a folder of its kind."""

import os
import re
from contextlib import suppress
from typing import Any

import msgspec

from edgemeter.formats.extras import need, quietly
from edgemeter.records.documents import decode_json
from edgemeter.records.errors import EdgemeterError, brief
from edgemeter.records.files import read_text, without_comments


def is_named(model: object) -> bool:
    return isinstance(model, str) and model.startswith(("timm:", "torchvision:", "hf:")) and not os.path.exists(model)


def repository(name: str) -> str:
    """The folder or the id in `hf:ID_OR_FOLDER`."""
    given = os.path.expanduser(name.removeprefix("hf:"))
    return os.path.dirname(given) or "." if os.path.isfile(given) else given


def hub_file(name: str, repository_id: str, file: str, instead: str) -> str:
    """Its path in Hugging Face's cache, once it is downloaded. `instead` says what to do without it."""
    hub = need("huggingface_hub", name)
    try:
        with quietly():
            return str(hub.hf_hub_download(repository_id, file))
    except Exception as error:  # those of its HTTP client too
        cause, fix = _why_not_downloaded(name, repository_id, file, error)
        instead = instead[0].lower() + instead[1:]
        raise EdgemeterError(name, cause, f"{fix}, or {instead}") from error


def _why_not_downloaded(name: str, repository_id: str, file: str, error: Exception) -> tuple[str, str]:
    errors, constants = need("huggingface_hub.errors", name), need("huggingface_hub.constants", name)
    reason = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ else error
    status = getattr(getattr(reason, "response", None), "status_code", None)
    if constants.HF_HUB_OFFLINE:
        return f"{file} is not in Hugging Face's cache, and offline mode is on", "Unset HF_HUB_OFFLINE"
    if isinstance(reason, errors.GatedRepoError):
        return f"{repository_id} is gated", "Accept its licence on Hugging Face and log in with `hf auth login`"
    if isinstance(reason, errors.RepositoryNotFoundError):
        return f"Hugging Face has no repository {repository_id}, or it is private", "Check the name"
    if status == 429:
        return "Hugging Face is limiting your requests (HTTP 429)", "Try again later"
    if status and status >= 500:
        return f"Hugging Face is not available (HTTP {status})", "Try again later"
    if status:
        return f"Hugging Face has no {file} for {repository_id}, or you have no access to it", "Check the name"
    return f"{file} could not be downloaded ({type(reason).__name__})", "Check the network"


def config_of(name: str, file: str = "config.json") -> dict[str, Any]:
    given = os.path.expanduser(name.removeprefix("hf:"))
    path = given if os.path.isfile(given) and file == "config.json" else os.path.join(repository(name), file)
    if not os.path.exists(given) and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", given, re.ASCII):
        path = hub_file(name, given, file, f"Name a folder that holds its {file}")
    elif not os.path.isfile(path):
        raise EdgemeterError(name, f"no {file} is there", f"Download the model's {file}, and name its folder")
    try:
        found: dict[str, Any] = decode_json(without_comments(read_text(path)), dict[str, Any])
    except msgspec.DecodeError as error:
        raise EdgemeterError(path, f"not a model's config ({brief(error, 100)})", "Download it again") from error
    return found


def has_file(name: str, file: str) -> bool:
    """Whether the model's folder or repository holds it."""
    folder = repository(name)
    if os.path.isdir(folder):
        return os.path.isfile(os.path.join(folder, file))
    with suppress(EdgemeterError):
        return bool(hub_file(name, folder, file, "do without it"))
    return False
