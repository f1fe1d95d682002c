"""`steps.csv`, the file of a run's step log.

Rows are appended as they come, and the checkpoint counts them. So a run that resumes first drops
those that it is about to write again.
"""

from collections.abc import Sequence
from io import BytesIO
from pathlib import Path

import pandas as pd

from ocar_repro._files import replacing
from ocar_repro._methods.step_log import STEP_COLUMNS


class StepFile:
    "The file at `path`, cut back to its first `rows`."

    def __init__(self, path: Path, rows: int) -> None:
        self.path = path
        self._rewrite(self._read().head(rows) if rows else pd.DataFrame(columns=STEP_COLUMNS))

    def _read(self) -> pd.DataFrame:
        text = self.path.read_bytes() if self.path.exists() else b""
        whole_lines = text[: text.rfind(b"\n") + 1] or ",".join(STEP_COLUMNS).encode()
        return pd.read_csv(BytesIO(whole_lines), dtype=str, keep_default_na=False)

    def _rewrite(self, table: pd.DataFrame) -> None:
        with replacing(self.path) as file:
            table.to_csv(file, index=False, lineterminator="\n")
        self.columns = list(table.columns)

    def append(self, rows: Sequence[dict[str, float]], batch: int, first_step: int) -> None:
        "Add the `rows` of one batch. A new column is empty in all earlier rows."
        table = pd.DataFrame(rows).assign(
            batch=batch, step=range(first_step, first_step + len(rows))
        )
        if new := [name for name in table.columns if name not in self.columns]:
            self._rewrite(self._read().reindex(columns=[*self.columns, *new]))
        table = table.reindex(columns=self.columns)
        table.to_csv(self.path, mode="a", header=False, index=False, lineterminator="\n")
