"""Try one small model of every family that timm lists: learn, grow, save, load and predict.

    python benchmarks/studies/timm_families.py FILE

The weights are random, so nothing is downloaded, and a deep model is cut to two blocks where its
family allows that. Families that are already in FILE are skipped.
"""

import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import pandas as pd
import timm
import torch

from ocar_repro import OnlineLearner
from ocar_repro._methods import methods
from ocar_repro._run.machine import computing

SMALL = "test|atto|femto|pico|nano|xxs|xs|tiny|_t\\b|_t_|_ti_|[bdhmst]0|0[025]|11|18|small|_s"
MOST_WEIGHTS = 100e6
original = timm.create_model


def create(name: str, pretrained: bool = False, **options: Any) -> torch.nn.Module:
    try:
        return original(name, **options, depth=2)
    except (TypeError, ValueError, AssertionError):
        return original(name, **options)


def smallest(family: str) -> tuple[int, str]:
    def weights(name: str) -> int:
        try:
            with torch.device("meta"):
                return sum(p.numel() for p in create(name).parameters())
        except (RuntimeError, NotImplementedError):  # it reads a value as it is built
            return int(MOST_WEIGHTS)

    names = timm.list_models(module=family)
    hints = SMALL.split("|")
    names.sort(key=lambda name: [not re.search(hint, name) for hint in hints])
    return min((weights(name), name) for name in names[:4])


def outcome(name: str, freeze: bool) -> str:
    """At 64 pixels, which is quick, or else at the model's own size."""
    return "ok" if attempt(name, freeze, input_size=64) == "ok" else attempt(name, freeze)


def attempt(name: str, freeze: bool, **size: int) -> str:
    x = torch.randint(256, (4, 3, 40, 40), dtype=torch.uint8, generator=torch.manual_seed(0))
    try:
        learner = OnlineLearner(f"timm:{name}", freeze=freeze, passes=1, memory_size=0, **size)
        learner.observe(x[:2], [0, 1])
        if freeze:
            learner.observe(x[2:], [1, 2])
            with tempfile.TemporaryDirectory() as folder:
                learner.save(path := Path(folder, "learner.pt"))
                loaded = OnlineLearner.load(path)
            torch.testing.assert_close(loaded.predict_proba(x[:1]), learner.predict_proba(x[:1]))
        return "ok" if learner.predict_proba(x[:1]).isfinite().all() else "not finite"
    except Exception as error:
        return f"{type(error).__name__}: {str(error).splitlines()[0][:150]}"


if __name__ == "__main__":
    timm.create_model = create
    methods._WIDEST_FACTOR = 256  # wide inverses would take hours
    file = Path(sys.argv[1])
    rows = pd.read_csv(file).to_dict("records") if file.exists() else []
    with computing(threads=1):
        for family in sorted(set(timm.list_modules()) - {row["family"] for row in rows}):
            size, name = smallest(family)
            tried = {
                way: outcome(name, way == "frozen") if size <= MOST_WEIGHTS else "too large"
                for way in ("frozen", "trained")
            }
            rows.append({"family": family, "model": name, **tried, "timm": timm.__version__})
            print(*rows[-1].values(), flush=True)
            pd.DataFrame(rows).to_csv(file, index=False)
