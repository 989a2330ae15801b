"""Turns an exception into the one line that the command prints."""

import os
import site
import sys
import traceback
from pathlib import Path

from hydra.errors import InstantiationException

from lightning_mp.comm.health import RankError

# These errors of torch run over many lines. A part of each one's text maps to a shorter message.
_CHECKPOINT_ERRORS = {
    "does not match this module. Error(s) in": "it is of another model. Repeat that run's model keys, such as "
    "model.lora_rank.",
    "Weights only load failed": "it is no checkpoint, or holds objects that may run code. If it is one of your own, "
    "set trust_ckpt=true.",
}
_FOLDERS = (sys.prefix, sys.base_prefix, site.getusersitepackages(), Path(__file__).parents[1])
_LIBRARIES = tuple(os.path.join(os.path.realpath(each), "") for each in _FOLDERS)


def explain(error: BaseException) -> str:
    """Returns the message and the line of the user's code that led to it, or under HYDRA_FULL_ERROR the traceback."""
    if os.environ.get("HYDRA_FULL_ERROR") == "1":
        return "".join(traceback.format_exception(error))
    while isinstance(error, InstantiationException) and error.__cause__ is not None:
        error = error.__cause__
    for words, message in _CHECKPOINT_ERRORS.items():
        if words in str(error):
            return f"ckpt_path: {message}"
    text = str(error) if " " in str(error) and not isinstance(error, LookupError) else repr(error)
    frames = [each for each in traceback.extract_tb(error.__traceback__) if _is_user_code(each.filename)]
    if not frames or isinstance(error, RankError):
        return text
    return f"{text} ({frames[-1].filename}, line {frames[-1].lineno}, in {frames[-1].name})"


def _is_user_code(path: str) -> bool:
    return os.path.isfile(path) and not os.path.realpath(path).startswith(_LIBRARIES)
