"""The options that decide a run's result. A checkpoint keeps them."""

import argparse
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from ...models import WORKLOADS
from ..errors import UserError
from .networks import is_known, recipe

TABLES = (".csv", ".tsv", ".tab", ".parquet", ".pq")
_FORMAT_OPTIONS = "separator", "decimal", "encoding", "header_row"
TABLE_OPTIONS = "target", "ignore", "categories", "numbers", *_FORMAT_OPTIONS

_MAY_CHANGE = "data", "test", "weights", "epochs"  # files move, and runs are made longer


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class Settings:
    """Paths are absolute. The fields with defaults are missing from the runs of version 0.1."""

    model: str  # a built-in network's name, or FILE:FUNCTION
    data: str | None  # None for the data that comes with tilegrad
    epochs: int  # 0 until the size of the data has decided it
    batch_size: int
    lr: float
    seed: int
    amp: str | None  # the low precision's dtype
    test: str | None = None
    weights: str | None = None
    task: str | None = None
    exact_labels: bool = False
    target: str | None = None
    ignore: tuple[str, ...] = ()
    categories: tuple[str, ...] = ()
    numbers: tuple[str, ...] = ()
    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    header_row: int | None = None
    image_size: tuple[int, int] | None = None
    augment: bool = False

    @property
    def _suffix(self) -> str:
        return Path(self.data or "").suffix.lower()

    @property
    def has_table(self) -> bool:
        is_named = self._suffix in TABLES or (self.target and self._suffix != ".npz")
        return bool(is_named and self.data and not Path(self.data).is_dir())

    @property
    def has_text(self) -> bool:
        if self.model in WORKLOADS:
            return WORKLOADS[self.model].tokens
        return self._suffix in (".txt", ".md") and not self.target

    @property
    def files(self) -> list[Path]:
        """What the run was made from."""
        named = self.data, self.test, self.weights, self.model.rpartition(":")[0]
        return [Path(x) for x in named if x]

    def refuse(self, data: str, *names: str) -> None:
        """Raises if one of these options, which mean nothing for this data, was given."""
        if given := [name for name in names if getattr(self, name)]:
            raise ValueError(f"{_flag(given[0])} does not apply to {data}")


def _given(args: argparse.Namespace) -> dict[str, Any]:
    def kept(x: Any) -> Any:
        return str(x.absolute()) if isinstance(x, Path) else tuple(x) if isinstance(x, list) else x

    values = {field.name: getattr(args, field.name, None) for field in fields(Settings)}
    return {name: kept(x) for name, x in values.items() if x is not None}


def new_settings(args: argparse.Namespace) -> Settings:
    settings = replace(Settings("mlp", None, 0, 0, 0, 0, None), **_given(args))
    model = args.model or ("tabular" if settings.has_table else "mlp")
    usual = replace(settings, model=model, batch_size=recipe(model).batch_size, lr=recipe(model).lr)
    return replace(usual, **_given(args))


def saved_settings(saved: dict[str, Any], args: argparse.Namespace) -> Settings:
    """The saved settings. Files may have moved and the run may be made longer, but no more."""
    if not set(saved) <= set(Settings.__annotations__) or not is_known(saved["model"]):
        raise UserError("the run was started by a later version of tilegrad: upgrade this one")
    settings, given = Settings(**saved), _given(args)
    for name, value in given.items():
        old = getattr(settings, name)
        has_moved = name == "model" and ":" in old and ":" in value
        if value != old and name not in _MAY_CHANGE and not has_moved:
            shown = " ".join(map(str, old)) if isinstance(old, tuple) else old
            was = f"with {_flag(name)} {shown}" if old or name in ("lr", "seed") else None
            raise UserError(
                f"the run was started {was or f'without {_flag(name)}'}, and that cannot change"
            )
    return replace(settings, **given)
