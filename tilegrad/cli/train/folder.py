"""The folder of `--out`: a checkpoint, and the metrics and the plots, which follow from it."""

import fcntl
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ... import load, save
from ...engine.files import replacing
from ..errors import UserError, reporting
from .reports import REPORTS, draw_curves
from .trainer import Trainer


def write_file(path: Path, content: bytes) -> None:
    with reporting("write", path), replacing(path) as file:
        file.write(content)


def check_spares(out: Path, inputs: Iterable[Path]) -> None:
    """Raises if writing `out` would destroy one of the `inputs`."""
    for path in inputs:
        with suppress(OSError):  # one of the two is not there
            if out.samefile(path):
                raise UserError(f"the output would overwrite {path}, an input: name another")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self._checkpoint = path, path / "checkpoint.safetensors"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other runs out. A new folder goes again if nothing was saved in it."""
        is_new = not self.path.exists()
        with reporting("write", self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            folder = os.open(self.path, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(folder)
            raise UserError(f"another run is using {self.path}: name another folder") from None
        except OSError:
            pass  # some network file systems have no locks
        try:
            yield
        finally:
            with suppress(OSError):
                if is_new:
                    self.path.rmdir()
            os.close(folder)

    def read(self, purpose: str = "resume") -> dict[str, Any]:
        with reporting("read", self.path):
            if not self._checkpoint.exists():
                raise UserError(f"there is no run to {purpose}: {self._checkpoint} does not exist")
            state = load(self._checkpoint)
        if not isinstance(state, dict) or not {"settings", "fingerprint", "step"} <= set(state):
            raise UserError(f"{self._checkpoint} was not written by tilegrad train")
        return state

    def check_unused(self) -> None:
        """Raises if a new run would overwrite work. A run that made no step is none."""
        with reporting("read", self.path):
            used = self._checkpoint.exists() and self.read()["step"]
        if used:
            raise UserError(
                f"{self.path} already holds a run: add --resume to go on with it, "
                "or name another folder"
            )

    def check_spares(self, inputs: list[Path]) -> None:
        for name in ("metrics.jsonl", "curves.png", *REPORTS):
            check_spares(self.path / name, inputs)

    def save(self, trainer: Trainer) -> None:
        trainer.mean_loss()  # weights that have blown up must not replace good ones
        with reporting("write", self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            save(trainer.state_dict(), self._checkpoint)
        # Written whole, so that a resumed run neither repeats a line nor leaves half of one.
        lines = "".join(f"{json.dumps(record)}\n" for record in trainer.history)
        write_file(self.path / "metrics.jsonl", lines.encode())

    def draw(self, history: list[dict[str, float]]) -> None:
        if history:
            write_file(self.path / "curves.png", draw_curves(history))

    def write(self, files: dict[str, bytes]) -> None:
        for name, content in files.items():
            write_file(self.path / name, content)
