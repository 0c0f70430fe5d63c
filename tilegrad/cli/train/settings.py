"""The options that decide a run's result. A checkpoint keeps them."""

import argparse
from dataclasses import dataclass, replace
from typing import Any

from ...models import WORKLOADS
from ..errors import UserError


@dataclass(frozen=True)
class Settings:
    model: str
    data: str | None  # an absolute path, or None for the data that comes with tilegrad
    epochs: int  # 0 until the size of the data has decided it
    batch_size: int
    lr: float
    seed: int
    amp: str | None  # the low precision's dtype


def new_settings(args: argparse.Namespace) -> Settings:
    model = args.model or "mlp"
    return Settings(
        model=model,
        data=args.data and str(args.data.absolute()),
        epochs=args.epochs or 0,
        batch_size=args.batch_size or WORKLOADS[model].batch_size,
        lr=WORKLOADS[model].lr if args.lr is None else args.lr,
        seed=args.seed or 0,
        amp=args.amp,
    )


def resumed_settings(args: argparse.Namespace, saved: dict[str, Any]) -> Settings:
    """The saved settings. The data may have moved and the run may be made longer, but no more."""
    if set(saved) != set(Settings.__annotations__) or saved["model"] not in WORKLOADS:
        raise UserError("the run was started by a later version of tilegrad: upgrade this one")
    for name in ("model", "batch_size", "lr", "seed", "amp"):
        if getattr(args, name) not in (None, saved[name]):
            option = "--" + name.replace("_", "-")
            was = f"without {option}" if saved[name] is None else f"with {option} {saved[name]}"
            raise UserError(f"the run was started {was}, and --resume cannot change that")
    data = str(args.data.absolute()) if args.data else saved["data"]
    return replace(Settings(**saved), data=data, epochs=args.epochs or saved["epochs"])
