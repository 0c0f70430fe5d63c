"""`--model` and `--weights`: a built-in network or the user's own, and what it starts from."""

import hashlib
import importlib.util
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ... import Tensor, from_torch, load, nn, optim, register_torch_op
from ... import distributed as dist
from ...data.labels import some
from ...data.loader import seeded
from ...engine.device.cpu.build import BuildError
from ...engine.distributed.batch_norm import sync_batch_norm
from ...engine.optional import MissingLibrary
from ...engine.state import fitted
from ...models import WORKLOADS, Workload, tabular
from ..errors import UserError, reporting
from ..text import warn

BUILT_IN = WORKLOADS | {"tabular": Workload(tabular, (1,), 1, 64, optim.Adam, 0.02)}

_OWN = replace(WORKLOADS["mlp"], batch_size=64, lr=0.001)
_WRAPPERS = "model", "state_dict", "model_state_dict", "model_state", "net", "weights"


def is_known(model: str) -> bool:
    return model in BUILT_IN or ":" in model


def recipe(model: str) -> Workload:
    """The batch size, the optimizer and the learning rate that suit the model."""
    return BUILT_IN.get(model, _OWN)


def source_digest(model: str) -> str | None:
    """It tells whether the user's file has changed since a run was saved."""
    file = model.rpartition(":")[0]
    return hashlib.sha256(Path(file).read_bytes()).hexdigest() if file else None


@contextmanager
def blaming_the_model(model: str) -> Iterator[None]:
    """Reports what the user's own model raises in one line, with its place in their file."""
    try:
        yield
    except (UserError, BuildError, MissingLibrary, MemoryError, BrokenPipeError):
        raise
    except Exception as error:
        if not (file := model.rpartition(":")[0]):
            raise
        lines = [x.lineno for x in traceback.extract_tb(error.__traceback__) if x.filename == file]
        where = f"{file}, line {lines[-1]}" if lines else model
        raise UserError(f"{where}: {type(error).__name__}: {error}") from error


def _builder(model: str) -> Any:
    file, _, function = model.rpartition(":")
    if not Path(file).is_file():
        raise UserError(
            f"{file} does not exist: name the model's file with --model FILE:{function}"
        )
    spec: Any = importlib.util.spec_from_file_location("tilegrad_model", file)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if (folder := str(Path(file).parent)) not in sys.path:
        sys.path.insert(0, folder)  # as for a script, so that it can import its neighbours
    # Not through the loader, whose cached bytecode can miss an edit.
    exec(compile(Path(file).read_bytes(), file, "exec", dont_inherit=True), vars(module))
    if not callable(getattr(module, function, None)):
        raise UserError(f"{file} has no function {function}(shape, outputs)")
    return getattr(module, function)


def _batch_norm_over_ranks(x: Tensor, *settings: Any) -> Tensor:
    weight, bias, mean, variance, training, momentum, eps, _cudnn = settings
    return sync_batch_norm(x, mean, variance, weight, bias, training, 1 - momentum, eps)


def build_network(model: str, example: Tensor, outputs: int, seed: int) -> nn.Module:
    """A new network for inputs like those of the batch `example`."""
    if model in BUILT_IN:
        return BUILT_IN[model].network(example.shape[1:], outputs)
    with blaming_the_model(model), seeded([seed % 2**32]):
        if torch := sys.modules.get("torch"):  # it draws a PyTorch model's first weights
            torch.manual_seed(seed % 2**64)
        network = _builder(model)(example.shape[1:], outputs)
        if torch and isinstance(network, torch.nn.Module):
            if dist.get_world_size() > 1:
                register_torch_op("batch_norm")(_batch_norm_over_ranks)
            network = from_torch(network.train(), (example,))
    if not isinstance(network, nn.Module):
        raise UserError(
            f"{model} must return a tilegrad or a PyTorch Module, not a {type(network).__name__}"
        )
    return network


def output_of(network: nn.Module, x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The logits or the values, which must have `shape` for each sample."""
    y = network(x)
    y = y.get("logits", y) if isinstance(y, Mapping) else y[0] if isinstance(y, tuple) else y
    y = y[:, None] if isinstance(y, Tensor) and y.ndim == 1 else y
    if not isinstance(y, Tensor) or y.shape != (len(x), *shape):
        got = y.shape if isinstance(y, Tensor) else f"a {type(y).__name__}"
        raise UserError(f"the model must give {(len(x), *shape)} for {x.shape}, but gives {got}")
    return y


def restore(network: nn.Module, run: dict[str, Any], model: str) -> None:
    """Loads a run's weights."""
    try:
        network.load_state_dict(run["model"])
    except (KeyError, ValueError) as error:
        raise UserError(f"{model} is not the model that the run trained: {error.args[0]}") from None
    if run.get("source") != source_digest(model):
        warn(f"{model} has changed since the run was saved")


def _weights_in(path: str) -> dict[str, Any]:
    with reporting("read", path):
        saved = load(path)
    while isinstance(saved, dict) and (
        inner := [saved[key] for key in _WRAPPERS if isinstance(saved.get(key), dict)]
    ):
        saved = inner[0]
    items = saved.items() if isinstance(saved, dict) else ()
    return {str(key): x for key, x in items if isinstance(x, Tensor | np.ndarray)}


def start_from(network: nn.Module, path: str) -> str:
    """Loads the tensors that fit, so that a head for other classes stays new. Says what it did."""
    own, saved = network.state_dict(keep_var=True), _weights_in(path)
    # DataParallel, torch.compile and Lightning put a name before each key.
    while saved and not own.keys() & saved.keys():
        if len({key.partition(".")[0] for key in saved}) > 1 or not all("." in x for x in saved):
            break
        saved = {key.partition(".")[2]: x for key, x in saved.items()}
    fitting = {}
    for key in own.keys() & saved.keys():
        try:
            fitting[key] = fitted(key, saved[key], own[key])
        except (TypeError, ValueError, OverflowError) as error:
            if saved[key].shape == own[key].shape:
                raise UserError(f"{path}: {error}") from None
    if not fitting:
        raise UserError(
            f"no tensor of {path} fits the model by name and shape: "
            f"it has {some(saved, 3) or 'none'}, and the model has {some(own, 3)}"
        )
    new = network.load_state_dict(fitting, strict=False).missing_keys
    unused = [key for key in saved if key not in own and not key.endswith("num_batches_tracked")]
    return (
        f"{len(own) - len(new)} of {len(own)} tensors from {path}"
        + (f"; new, as it lacks them or has another shape: {some(new)}" if new else "")
        + (f"; not used: {some(unused, 3)}" if unused else "")
    )
