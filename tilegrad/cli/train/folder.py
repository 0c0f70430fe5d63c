"""The folder of `--out`: a checkpoint, and the metrics and the plot, which follow from it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ...atomic import replacing
from ...checkpoint import load, save
from ..errors import UserError
from .curves import draw_curves
from .trainer import Trainer


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self._checkpoint = path, path / "checkpoint.safetensors"

    @contextmanager
    def _reporting(self, action: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            where = error.filename or self.path
            raise UserError(f"cannot {action} {where}: {error.strerror or error}") from None

    def read(self) -> dict[str, Any]:
        with self._reporting("read"):
            if not self._checkpoint.exists():
                raise UserError(f"there is no run to resume: {self._checkpoint} does not exist")
            state = load(self._checkpoint)
        if not isinstance(state, dict) or not {"settings", "fingerprint", "step"} <= set(state):
            raise UserError(f"{self._checkpoint} was not written by tilegrad train")
        return state

    def check_unused(self) -> None:
        """Raises if a new run would overwrite work. A run that made no step is none."""
        with self._reporting("read"):
            used = self._checkpoint.exists() and self.read()["step"]
        if used:
            raise UserError(
                f"{self.path} already holds a run: add --resume to go on with it, "
                "or name another folder"
            )

    def save(self, trainer: Trainer) -> None:
        trainer.mean_loss()  # weights that have blown up must not replace good ones
        with self._reporting("write"):
            self.path.mkdir(parents=True, exist_ok=True)
            save(trainer.state_dict(), self._checkpoint)
            # Written whole, so that a resumed run neither repeats a line nor leaves half of one.
            with replacing(self.path / "metrics.jsonl") as file:
                file.writelines(f"{json.dumps(record)}\n".encode() for record in trainer.history)

    def draw(self, history: list[dict[str, float]]) -> None:
        if history:
            with self._reporting("write"), replacing(self.path / "curves.png") as file:
                draw_curves(history, file)
