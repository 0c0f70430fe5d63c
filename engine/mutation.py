"""Every change to a tensor: who else holds its storage, copy-on-write, and telling the tracer.

A tensor changes in one of two ways. *State* is overwritten in place, and keeps its address because
a captured graph has frozen it. Any other tensor *moves* to the storage of its new value.
No other module counts references.
"""

from __future__ import annotations

import dis
import itertools
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from ..kernels.layout import VECTOR_BYTES
from .caller import warn_user
from .device.base import NO_BLOCK, Storage
from .observers import observers

if TYPE_CHECKING:
    import numpy as np

    from .tensor import Tensor

new_key = itertools.count().__next__


class _Version:
    """Moves on when a module, a gradient or a flag changes, or state gets an alias.

    While it stands still, a static trace need not check any of them again.
    """

    stamp = -1

    def bump(self) -> None:
        self.stamp = new_key()


version = _Version()


class Journal:
    """Undoes what a traced call has done to the tensors before it, if its ops never run."""

    def __init__(self) -> None:
        self.commit()

    def commit(self) -> None:
        self.undo: dict[Any, Callable[[], Any]] = {}
        self.first_key, self.overwrites = new_key(), False

    def roll_back(self) -> None:
        while self.undo:
            self.undo.popitem()[1]()
        version.bump()


def will_set(table: MutableMapping[Any, Any], key: Any) -> None:
    """Is called before an item changes, so that a trace which fails can put it back."""
    if (tracer := observers.tracer) and (id(table), key) not in (undo := tracer.journal.undo):
        put_back: Any = table.__setitem__ if key in table else table.pop
        undo[id(table), key] = partial(put_back, key, table.get(key))


# Aliases


def _is_shared(x: Tensor) -> bool:
    """Whether a view, a `detach()` or a tape holds its storage too."""
    tracer = observers.tracer
    is_in_trace = tracer and (x._storage.slot is not None or x._storage in tracer.state_in_use())
    return sys.getrefcount(x._storage) > (3 if is_in_trace else 2)  # the field and the argument


def still_held(storages: list[Storage]) -> list[bool]:
    """For each, whether anything but this list refers to it."""
    return [count > 2 for count in map(sys.getrefcount, storages)]


def _is_sole_owner(x: Tensor) -> bool:
    is_whole = x._storage.nbytes == x._layout.nbytes and x._layout.is_dense
    return is_whole and x._storage.slot is None and not _is_shared(x)


def unshare(x: Tensor) -> None:
    """Moves `x` to a copy of what it shows, at the same alignment, and tells no one."""
    low, high = (end * x.dtype.itemsize for end in x._layout.reach)
    phase = (x._offset + low) % VECTOR_BYTES
    x._storage, x._offset = x._storage.copied(x._offset + low, high - low, phase), phase - low


# State


def is_state(x: Tensor) -> bool:
    return x._pinned


def make_state(x: Tensor) -> Tensor:
    """Makes `x` the only holder of its memory, which it then keeps, and which may be written."""
    tracer = observers.tracer
    if observers.recorder is not None:
        observers.recorder.note_write(x)
    if not x._pinned:
        if not _is_sole_owner(x):
            move(x, x.detach().to(x.device))
        elif tracer:
            tracer.note_upload(x._storage, is_current=False)
        x._pinned = x._storage.is_state = True
    elif _is_shared(x):
        _copy_on_write(x)
    return x


def make_all_state(tensors: Iterable[Tensor]) -> None:
    """`make_state` for each, which is quick for what is state already and has no alias."""
    tracer, is_recorded = observers.tracer, observers.recorder is not None
    in_use = tracer.state_in_use() if tracer else ()
    for x in tensors:
        if is_recorded or not x._pinned or sys.getrefcount(x._storage) > 2 + (x._storage in in_use):
            make_state(x)
            in_use = tracer.state_in_use() if tracer else ()  # a copy may have begun a segment


def _copy_on_write(x: Tensor) -> None:
    """State keeps its address, so the storage that its aliases hold is what becomes the copy."""
    tracer, old = observers.tracer, x._storage
    new = tracer.defer_copy(x) if tracer else old.copied()
    if tracer:
        tracer.journal.undo[new_key()] = partial(_swap_back, weakref.ref(x), weakref.ref(old))
    version.bump()
    x._storage, new.is_state = new, True
    old.swap(new)
    old.is_state = False
    if tracer:
        tracer.note_swap(old, new)


def _swap_back(owner: weakref.ref[Tensor], shared: weakref.ref[Storage]) -> None:
    if (x := owner()) is not None and (old := shared()):
        if old.block is NO_BLOCK:
            old.swap(x._storage)
        x._storage, old.is_state = old, True


def upload_into(x: Tensor, data: np.ndarray) -> None:
    """Overwrites row-major state from the host, with one copy and no launch. Not for a trace."""
    make_state(x).device.write(x._storage, data)


def keeps_address(x: Tensor, value: Tensor) -> bool:
    """Whether `value` is to be copied into `x`. Loose state moves if it does not fit."""
    if x._loose and (x.shape, x.dtype, x.device) != (value.shape, value.dtype, value.device):
        _release(x)
    return x._pinned


def may_write_part(x: Tensor) -> bool:
    """Whether `writing_part` can spare a copy of `x`."""
    tracer = observers.tracer
    return x._pinned or (tracer.will_meet_again(x) if tracer else _is_sole_owner(x))


@contextmanager
def writing_part(x: Tensor) -> Iterator[None]:
    """Around an op that overwrites some of `x`, which need not be state.

    Under a trace it then stays *loose* state, so that the next call finds it where it was.
    """
    was_state = x._pinned
    try:
        yield
    finally:
        if not was_state and observers.tracer:
            x._loose = x._pinned
        elif not was_state:
            x._pinned = x._storage.is_state = False
    rekey(x)


# Moves


def _note_fields(x: Tensor) -> None:
    tracer = observers.tracer
    if tracer and x._born < tracer.journal.first_key:
        fields = x._storage, x._offset, x._layout, x._key, x._pinned, x._loose
        tracer.journal.undo.setdefault(id(x), partial(_restore, x, fields))


def _restore(x: Tensor, fields: tuple[Any, ...]) -> None:
    x._storage, x._offset, x._layout, x._key, x._pinned, x._loose = fields


def _release(x: Tensor) -> None:
    _note_fields(x)
    x._pinned = x._loose = False
    version.bump()


def move(x: Tensor, value: Tensor) -> None:
    """Makes `x` an alias of `value`."""
    if observers.recorder is not None:
        observers.recorder.note_move(x, value)
    _note_fields(x)
    x._storage, x._offset, x._layout = value._storage, value._offset, value._layout
    if x._storage.is_state:
        version.bump()


def relocate(x: Tensor, value: Tensor) -> None:
    """Gives `x` another dtype, device or order in memory. State then owns its new memory too."""
    was_state = x._pinned and not x._loose
    _release(x)
    move(x, value)
    if was_state:
        make_state(x)


def rekey(x: Tensor, recorded: Tensor | None = None) -> None:
    """After a write, tapes take `x` for the `recorded` value, or for a new one.

    An attached weight stays attached when it is loaded or updated.
    """
    if recorded is not None:
        x._key = recorded._key
    elif any(x._key in tape.tracked and not tape.is_leaf(x) for tape in observers.tapes):
        x._key = new_key()


@contextmanager
def rewound(x: Tensor, then: Tensor) -> Iterator[None]:
    """Gives `x` the value of a snapshot for a while. What is written to it meanwhile is lost."""
    now, pinned = x._snapshot(), x._pinned
    try:
        move(x, then)
        x._key, x._pinned = then._key, False
        yield
    finally:
        move(x, now)
        x._key, x._pinned = now._key, pinned


# Attributes that hold a tensor or None, as `.grad` does. A static trace must see them read and set.


def get_attribute(field: str, x: Tensor) -> Any:
    if observers.recorder is not None:
        observers.recorder.note_attribute(x, field, written=False)
    return getattr(x, field, None)


def set_attribute(field: str, x: Tensor, value: Tensor | None) -> None:
    if observers.recorder is not None:
        observers.recorder.note_attribute(x, field, written=True)
    if (old := getattr(x, field, None)) is not value:
        if (tracer := observers.tracer) and x._born < tracer.journal.first_key:
            undo = tracer.journal.undo
            if (key := (id(x), field)) not in undo:
                undo[key] = partial(setattr, x, field, old)
        setattr(x, field, value)
        version.stamp = new_key()


# Writes that would be lost


def warn_if_lost(x: Tensor, whole: bool) -> None:
    """Is called by a method that writes to `x`, some of it or the `whole`."""
    names = sys.getrefcount(x) - 3  # less that method's, ours and the argument
    if names == 1:
        caller = sys._getframe(2)  # `a[i] = b` also has `a` on its stack
        names -= caller.f_code.co_code[caller.f_lasti] == dis.opmap["STORE_SUBSCR"]
    is_temporary = not names and sys.version_info < (3, 14)  # which counts no local's reference
    is_part = whole and not x._pinned and x._storage.is_state
    is_lost = x._is_data or is_temporary or (is_part and x._layout.nbytes < x._storage.nbytes)
    if is_lost and not x._has_warned:
        x._has_warned = True
        warn_user(
            "this write is lost: x.data, x.detach() and x[i] are values of their own, and x stays "
            "as it is. Write to x itself: x[i] = value, x[i, j] = value, x += y or x.set_value(y)"
        )
