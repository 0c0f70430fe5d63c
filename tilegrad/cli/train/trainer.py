"""A run's whole state, and the step that moves it on."""

import math
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from ... import Tensor, nn, random
from ... import distributed as dist
from ... import functional as F
from ...amp import GradScaler, autocast
from ...autodiff import GradManager
from ...data.resident_loader import ResidentLoader
from ...engine.mutation import make_state
from ...jit import trace
from ..errors import UserError
from .language import Language
from .networks import recipe, restore, source_digest
from .settings import Settings
from .supervised import Supervised
from .tuning import tuning_state

Task = Supervised | Language


class Trainer:
    """Between two steps, `state_dict` holds all that decides the bits of the result."""

    def __init__(
        self, task: Task, settings: Settings, eager: bool = False, tune: float = 0
    ) -> None:
        """`tune` is the seconds that tuning may take."""
        self.task, self.settings, self._eager, self._tune = task, settings, eager, tune
        self.steps, self.total_steps = 0, settings.epochs * len(task.batches)
        self.history: list[dict[str, float]] = []  # the metrics of each finished epoch
        self.model = task.network()
        self._source = source_digest(settings.model)
        if not any(p.requires_grad for p in self.model.parameters()):
            raise UserError(f"{settings.model} has no parameters to train")
        parameters = self.model.parameters()
        self._gm = GradManager().attach(parameters)
        self._share = self._join_ranks() if dist.get_world_size() > 1 else None
        # The device has the epoch's rates and its own place among them, so a step uploads nothing.
        self._place, self._rates = make_state(Tensor(0)), make_state(F.zeros(len(task.batches)))
        self._lr = make_state(F.zeros(()))
        self._optimizer = recipe(settings.model).optimizer(parameters, lr=self._lr)
        self._precision = autocast(bool(settings.amp), settings.amp or "float16")
        # bfloat16 has float32's range, and so needs no scaling.
        self._scaler = GradScaler(2.0**12) if settings.amp == "float16" else None
        self._loss_sum = make_state(F.zeros(()))  # over this epoch
        level = 1 if tune and not eager else 0
        self._run_update = trace(self._update, static=True, opt_level=level, tune=tune)
        self._run_update.enabled = bool(tune) or not eager  # only a trace sees a step's products

    def _join_ranks(self) -> slice:
        """Makes the ranks train one model. Returns the rows of each batch that are this rank's."""
        rank, ranks, size = dist.get_rank(), dist.get_world_size(), self.task.batch_size
        if size < ranks:
            raise UserError(f"a batch of {size} cannot be shared by {ranks} ranks")
        for layer in self.model.modules():
            if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
                layer.__class__ = nn.SyncBatchNorm  # type: ignore[assignment]
                layer.group = dist.WORLD
        self._gm.attach(self.model.parameters(), dist.make_allreduce_cb("sum"))
        return slice(rank * size // ranks, (rank + 1) * size // ranks)

    def _loss(self, batch: tuple[Tensor, ...]) -> Tensor:
        """This rank's part of the batch's mean loss."""
        if self._share is None:
            return self.task.loss(self.model, batch)
        local = tuple(x[self._share] for x in batch)
        return self.task.loss(self.model, local) * (len(local[0]) / len(batch[0]))

    @property
    def steps_in_epoch(self) -> int:
        return self.steps - len(self.history) * len(self.task.batches)

    def _rate(self, step: int) -> float:
        """A short linear rise, then half a cosine down to zero."""
        rise = min(1, (step + 1) / (0.03 * self.total_steps))
        return self.settings.lr * (rise * (1 + math.cos(math.pi * step / self.total_steps)) / 2)

    def begin_epoch(self) -> Iterator[tuple[Tensor, ...]]:
        """What to give to each `step` that is left of the present epoch."""
        first = self.steps - self.steps_in_epoch
        self._rates.set_value([self._rate(first + i) for i in range(len(self._rates))])
        self._place.set_value(self.steps_in_epoch)
        return iter(self.task.batches)

    def step(self, batch: tuple[Tensor, ...]) -> None:
        self._run_update(*batch)
        self._run_update.enabled = not self._eager
        self.steps += 1

    def stop_tuning(self) -> None:
        """Lets a first step end soon."""
        if tuner := self._run_update._programs.tuner:
            tuner.stopped = True

    def _update(self, *batch: Tensor) -> None:
        """The device's part of a step. It reads nothing back."""
        if isinstance(self.task.batches, ResidentLoader):
            batch = self.task.batches.gather(self._place)
        self._lr[...] = self._rates[self._place]
        self._place += 1
        with self._gm, self._precision:
            loss = self._loss(batch)
            if self._scaler:
                self._scaler.backward(self._gm, loss)
            else:
                self._gm.backward(loss)
        self._optimizer.step().clear_grad()
        self._loss_sum += F.distributed.all_reduce_sum(loss)

    def mean_loss(self) -> float:
        """The mean over this epoch so far. Raises if it is not finite."""
        loss = self._loss_sum.item() / max(self.steps_in_epoch, 1)
        if not math.isfinite(loss):
            raise UserError(
                f"the loss is {loss} in epoch {len(self.history) + 1}: "
                f"try an --lr below {self.settings.lr:g}"
            )
        return float(loss)

    def end_epoch(self) -> None:
        record = {"epoch": len(self.history) + 1, "step": self.steps, "loss": self.mean_loss()}
        with self._precision:
            record |= self.task.evaluate(self.model.eval())
        self.model.train()
        self.history.append(record)
        self._loss_sum.set_value(0.0)

    def report(self) -> dict[str, bytes]:
        with self._precision:
            return self.task.report(self.model.eval())

    def _parts(self) -> dict[str, Any]:
        parts = {"optimizer": self._optimizer, "batches": self.task.batches}
        return parts | ({"scaler": self._scaler} if self._scaler else {})

    def state_dict(self) -> dict[str, Any]:
        state = {name: part.state_dict() for name, part in self._parts().items()}
        # The schedule is saved as a `LambdaLR` and its optimizer would save it.
        (group,), peak = state["optimizer"]["param_groups"], self.settings.lr
        group.update(lr=self._rate(self.steps), initial_lr=peak)
        state["schedule"] = {"current_epoch": self.steps, "base_lrs": [peak]}
        if self._tune:
            state["tuning"] = tuning_state(self._tune)
        return state | {
            "model": self.model.state_dict(),
            "settings": asdict(self.settings),
            "source": self._source,
            "fingerprint": self.task.fingerprint,
            "preprocessing": self.task.preprocessing(),
            "history": self.history,
            "step": self.steps,
            "loss_sum": self._loss_sum.numpy(),
            "random": random.get_state(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["fingerprint"] != self.task.fingerprint:
            data = self.settings.data or "the built-in data"
            raise UserError(f"{data} is not the data that the run was started on")
        if state["step"] > self.total_steps:
            begun = -(-state["step"] // len(self.task.batches))
            raise UserError(f"--epochs must be {begun} or more, as the run has come that far")
        restore(self.model, state, self.settings.model)
        for name, part in self._parts().items():
            part.load_state_dict(state[name])
        self.steps, self.history = state["step"], state["history"]
        self._loss_sum.set_value(state["loss_sum"])
        random.set_state(state["random"])
