"""Telling a user's code from a library's.

A library is the standard library, an installed package, PyTorch or this package. All else is the
user's: scripts, notebooks, the modules beside them, and packages installed as editable.
"""

import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ocar_repro._errors import UsageError

ALWAYS_LIBRARIES = ("ocar_repro", "torch")  # even when they run from a clone


def package_of(namespace: Mapping[str, Any]) -> str:
    "The top-level package of the module with these globals."
    return str(namespace.get("__name__")).partition(".")[0]


def is_library(namespace: Mapping[str, Any]) -> bool:
    "Whether the module with these globals belongs to a library."
    package = package_of(namespace)
    if package in ALWAYS_LIBRARIES:
        return True
    place = str(namespace.get("__file__") or next(iter(namespace.get("__path__") or ()), ""))
    if package in sys.stdlib_module_names and (not place or place.startswith(sys.base_prefix)):
        return True
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(place).parts)


def arose_in_user_code(error: BaseException) -> bool:
    """Whether a user's code raised `error`, itself or by calling a library.

    An error that this package raises is ours, even where a user's code called us. So is one of our
    own classes, whoever raises it, except for a `UsageError` that wraps a user's error.
    """
    if isinstance(error, UsageError):
        return error.__cause__ is not None and arose_in_user_code(error.__cause__)
    if type(error).__module__.startswith("ocar_repro."):
        return False
    is_users = False
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if package_of(frame.f_globals) == "ocar_repro":
            is_users = False
        elif not is_library(frame.f_globals):
            is_users = True
    return is_users
