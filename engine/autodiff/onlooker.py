"""`Onlooker`, which stands among the tapes to be shown every op, and differentiates nothing."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, Self

from ..dispatch import Op, observers
from ..tensor import Tensor
from .tape import Node, Tape


class Onlooker(Tape):
    """A context in which `record` sees each op once it has run. Traced functions run op by op."""

    differentiates = False

    def __init__(self) -> None:
        self._scopes = ExitStack()

    def __enter__(self) -> Self:
        if observers.tracer is not None:
            self._scopes.enter_context(observers.tracer.aside("its ops are being watched"))
        super().__init__()
        self._scopes.callback(self.close)
        return self

    def __exit__(self, *exception: object) -> None:
        self._scopes.close()

    @property
    def pauses(self) -> int:
        """`no_grad` and the optimizers hide nothing from it."""
        return 0

    @pauses.setter
    def pauses(self, count: int) -> None: ...

    def record(self, op: Op, inputs: Sequence[Any], outputs: Sequence[Tensor]) -> None:
        raise NotImplementedError

    def record_external(self, *args: Any) -> None: ...

    def _add(self, node: Node) -> None: ...
