"""Names of models, and the files of those that are on Hugging Face or in a folder of its kind."""

import os
import re
from typing import Any

import msgspec

from edgemeter.formats.extras import need, quietly
from edgemeter.records.errors import EdgemeterError, brief
from edgemeter.records.files import decode_json, read_text, without_comments


def is_named(model: object) -> bool:
    return isinstance(model, str) and model.startswith(("timm:", "torchvision:", "hf:")) and not os.path.exists(model)


def repository(name: str) -> str:
    """The folder or the id in `hf:ID_OR_FOLDER`."""
    given = os.path.expanduser(name.removeprefix("hf:"))
    return os.path.dirname(given) or "." if os.path.isfile(given) else given


def hub_file(name: str, repository_id: str, file: str, fix: str) -> str:
    """Its path in Hugging Face's cache, once it is downloaded."""
    hub, errors = need("huggingface_hub", name), need("huggingface_hub.errors", name)
    try:
        with quietly():
            return str(hub.hf_hub_download(repository_id, file))
    except Exception as error:  # those of its HTTP client too
        if isinstance(error, errors.LocalEntryNotFoundError) or not isinstance(error, errors.HfHubHTTPError):
            cause, fix = (
                f"{file} could not be downloaded ({brief(error, 80)})",
                f"Check the name and the network. {fix}",
            )
        else:
            cause = f"Hugging Face has no {file} for {repository_id}, or you have no access to it"
        raise EdgemeterError(name, cause, fix) from error


def config_of(name: str, file: str = "config.json") -> dict[str, Any]:
    given = os.path.expanduser(name.removeprefix("hf:"))
    path = given if os.path.isfile(given) and file == "config.json" else os.path.join(repository(name), file)
    if not os.path.exists(given) and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", given, re.ASCII):
        path = hub_file(name, given, file, f"Or name a folder that holds its {file}")
    elif not os.path.isfile(path):
        raise EdgemeterError(name, f"no {file} is there", f"Download the model's {file}, and name its folder")
    try:
        found: dict[str, Any] = decode_json(without_comments(read_text(path)), dict[str, Any])
    except (msgspec.DecodeError, msgspec.ValidationError) as error:
        raise EdgemeterError(path, f"not a model's config ({brief(error, 100)})", "Download it again") from error
    return found
