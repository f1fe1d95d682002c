"""Whether a stored run or study was made by the code that a user passes now.

Releases up to d455b8f stored a digest of the method's or the network's own source, and of nothing
that it reached. What they stored goes on if that source is unchanged, since nothing more is known.
"""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ocar_repro._build.config import Config
from ocar_repro._build.digests import UNKNOWN

CODE_KEYS = ("method_code", "network")  # of a record's `config`


def earlier_digests(config: Config) -> dict[str, str]:
    "What an earlier release would have stored for the user's code in `config`."
    digests = {
        "method_code": config.method.earlier_code,
        "network": config.network.earlier_name if config.network else None,
    }
    return {key: digest for key, digest in digests.items() if digest}


def is_unknown(digest: object) -> bool:
    "Whether `digest`, or a network's name with one, stands for code that could not be followed."
    return isinstance(digest, str) and (digest.startswith(UNKNOWN) or f"@{UNKNOWN}" in digest)


def warn_if_unknown(identity: Mapping[str, Any]) -> None:
    "Say before a run starts that its folder will not be recognised again."
    digests = [identity.get("network_code"), *map(identity["config"].get, CODE_KEYS)]
    for digest in filter(is_unknown, digests):
        warnings.warn(
            f"the version of your code is {digest}, so this run cannot be resumed or reused, and a "
            "report averages it with no other. Make that object within a function, or pass it in "
            "a form that can be pickled",
            stacklevel=2,
        )


def warn_of_earlier_digest(path: Path) -> None:
    "Say that what `path` holds was recognised by an earlier release's digest."
    warnings.warn(
        f"{path} is from an earlier release, which recorded only your function or its file. If "
        "you have edited other code that it uses since then, choose another --out",
        stacklevel=2,
    )
