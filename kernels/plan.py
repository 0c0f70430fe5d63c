"""Plans: the buffers and kernel launches that compute one op for given layouts.

A planner is a function `(plan, *operands) -> outputs`. It asks `plan` for buffers and launches,
and sees no memory and no device, so it can plan for a GPU that is not there.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from .dtypes import DType, int32
from .joining import Joining, Variant
from .layout import VECTOR_BYTES, Ints, Layout
from .target import Target

# Ops that check indices on the device. A failed check leaves the op's place here, plus one, in
# the device's fault flag.
INDEXING_OPS = (
    "cross_entropy",
    "ctc_loss",
    "embedding",
    "gather",
    "indexing",
    "indexing_one_hot",
    "multinomial",
    "one_hot",
    "roi_align",
    "roi_pooling",
    "scatter",
    "warp_perspective",
)


@dataclass(frozen=True)
class Buffer:
    """A tensor as a planner sees it: a layout at some offset in one of the plan's slots.

    A slot holds an address when the plan runs, or, if `by_value`, a Python number.
    """

    slot: int
    layout: Layout
    offset: int = 0  # in bytes
    by_value: bool = False

    @property
    def shape(self) -> Ints:
        return self.layout.shape

    @property
    def strides(self) -> Ints:
        return self.layout.strides

    @property
    def dtype(self) -> DType:
        return self.layout.dtype

    @property
    def ndim(self) -> int:
        return self.layout.ndim

    @property
    def size(self) -> int:
        return self.layout.size

    def view(self, shape: Ints, strides: Ints, skip: int = 0) -> Buffer:
        """The same memory under another layout, which starts `skip` elements further on."""
        shift = skip * self.dtype.itemsize
        aligned = self.layout.aligned and shift % VECTOR_BYTES == 0
        layout = Layout(shape, strides, self.dtype, aligned)
        return Buffer(self.slot, layout, self.offset + shift, self.by_value)

    def permute(self, axes: Sequence[int]) -> Buffer:
        return self.view(tuple(self.shape[a] for a in axes), tuple(self.strides[a] for a in axes))

    def split_axis(self, axis: int, parts: int) -> Buffer:
        """Shows `axis` as two axes, the first of size `parts`."""
        inner, stride = self.shape[axis] // parts, self.strides[axis]
        shape, strides = list(self.shape), list(self.strides)
        shape[axis : axis + 1], strides[axis : axis + 1] = (parts, inner), (inner * stride, stride)
        return self.view(tuple(shape), tuple(strides))

    def broadcast(self, shape: Ints) -> Buffer:
        return self.view(shape, (0,) * (len(shape) - self.ndim) + self.strides)

    def slice(self, axis: int, picked: range) -> Buffer:
        shape, strides = list(self.shape), list(self.strides)
        skip = picked.start * strides[axis] if picked else 0
        shape[axis], strides[axis] = len(picked), strides[axis] * picked.step
        return self.view(tuple(shape), tuple(strides), skip)


@dataclass(frozen=True)
class Const:
    """An integer argument that is compiled in. Each value costs a compile."""

    value: int


@dataclass(frozen=True)
class Multiple:
    """A run-time integer argument, of which the compiler is told only a power-of-two factor."""

    value: int | Buffer
    of: int


def vector_width(dtype: DType, *counts: int) -> int:
    """How many elements one load can take, if all `counts` must be multiples of it."""
    return math.gcd(VECTOR_BYTES // dtype.itemsize, *counts)


def hint_strides(strides: Ints, width: int) -> tuple[Const | Multiple, ...]:
    """Strides as arguments, with the facts that make loads wide: ones, and multiples of `width`."""
    return tuple(Const(1) if s == 1 else Multiple(s, 1 if s % width else width) for s in strides)


def leaves(value: Any) -> Iterator[Any]:
    """The items of nested tuples."""
    if isinstance(value, tuple):
        for item in value:
            yield from leaves(item)
    else:
        yield value


@dataclass(frozen=True)
class Choice:
    """A problem that can be cut up in several ways. `fill(plan, candidate)` plans one of them."""

    name: str  # with all that decides which is fastest
    candidates: Sequence[Any]  # named tuples of integers, with the default first
    fill: Callable[[Plan, Any], None]
    outputs: tuple[Buffer, ...]
    dtype: DType  # to which the candidates round, each in its own order

    def pick(self, fields: Any) -> Any:
        """The candidate with these fields, if there is one."""
        return next((x for x in self.candidates if x._asdict() == fields), None)

    def on(self, target: Target) -> Any:
        """The candidate that the target's table names, or else the default."""
        return self.pick(target.tuned.get(self.name)) or self.candidates[0]


def writes(*parameters: str) -> Callable[[Any], Any]:
    """Declares the parameters that a body stores through. It only reads the others.

    The order of launches follows from this, and checked mode verifies it.
    """

    def declare(body: Any) -> Any:
        assert set(parameters) <= set(body.arg_names), body.__name__
        body.writes = frozenset(parameters)
        return body

    return declare


def buffers_in(arguments: Iterable[Any]) -> Iterator[Buffer]:
    for x in leaves(tuple(arguments)):
        if isinstance(x := x.value if isinstance(x, Multiple) else x, Buffer):
            yield x
        elif isinstance(x, Launch):
            yield from x.buffers


@dataclass(frozen=True, eq=False)
class Launch:
    """One kernel launch. Integers in `args` are 64-bit if `wide`, and compiled in if `frozen`."""

    kernel: Any
    grid: tuple[int, int, int]
    args: dict[str, Any]
    writes: frozenset[str]  # the names of the arguments that it stores through
    options: dict[str, Any]
    wide: bool = False
    frozen: bool = False
    choices: tuple[Choice, ...] = ()  # each on the first of the launches that it led to
    joining: Joining = Joining()  # noqa: RUF009, since it is immutable
    op: str = ""  # in a trace, what it came from

    @property
    def name(self) -> str:
        return str(self.kernel.__name__)

    @cached_property
    def members(self) -> tuple[Launch, ...]:
        """The launches that it joins, if it is `bodies.joined`."""
        return tuple(x for x in leaves(tuple(self.args.values())) if isinstance(x, Launch))

    @cached_property
    def buffers(self) -> tuple[Buffer, ...]:
        return tuple(buffers_in(self.args.values()))

    @cached_property
    def slots(self) -> frozenset[int]:
        return frozenset(x.slot for x in self.buffers)

    @cached_property
    def written(self) -> tuple[Buffer, ...]:
        own = buffers_in(x for name, x in self.args.items() if name in self.writes)
        return *own, *(x for member in self.members for x in member.written)

    def varied(self, variant: Variant) -> Launch:
        args, options = (
            {name: variant.changes.get(name, x) for name, x in given.items()}
            for given in (self.args, self.options)
        )
        grid = variant.programs, 1, 1
        return replace(self, grid=grid, args=args, options=options, joining=variant.joining)


@dataclass
class Plan:
    """What a planner has asked for so far. The op's inputs fill the first slots."""

    target: Target
    inputs: Sequence[Buffer | None]
    overwritten: Sequence[int] = ()  # the inputs that the launches may write
    allocations: list[Buffer] = field(default_factory=list)
    launches: list[Launch] = field(default_factory=list)
    outputs: Sequence[Buffer] = ()  # what the planner returned
    # The runs of launches that a trace may plan again, each as its `Chain`, `Product` or `Choice`,
    # by its first.
    fusible: dict[int, tuple[int, Any]] = field(default_factory=dict)
    fault_slot: int | None = None  # filled with the device's flag instead of new memory

    @property
    def slots(self) -> list[Buffer | None]:
        return [*self.inputs, *self.allocations]

    def empty(self, shape: Ints, dtype: DType, order: Iterable[int] | None = None) -> Buffer:
        """A new dense buffer: an output if the planner returns it, and workspace otherwise."""
        layout = Layout.dense(shape, dtype, None if order is None else [*order])
        self.allocations.append(Buffer(len(self.inputs) + len(self.allocations), layout))
        return self.allocations[-1]

    def mark_fusible(self, first: int, what: Any) -> None:
        """Says what the launches from number `first` on amount to."""
        if first < len(self.launches):
            self.fusible[first] = len(self.launches), what

    def choose(self, choice: Choice) -> None:
        first = len(self.launches)
        choice.fill(self, choice.on(self.target))
        if first < len(self.launches):
            launch = self.launches[first]
            self.launches[first] = replace(launch, choices=(choice, *launch.choices))
        self.mark_fusible(first, choice)

    @property
    def choices(self) -> list[Choice]:
        return [choice for launch in self.launches for choice in launch.choices]

    def suits(self, target: Target) -> bool:
        """Whether that target's table picks the same candidates as this plan's."""
        return all(choice.on(target) == choice.on(self.target) for choice in self.choices)

    def fault_flag(self, op: str) -> tuple[Buffer, int]:
        """The argument of `tiles.report_fault` for `op`."""
        if self.fault_slot is None:
            self.fault_slot = self.empty((), int32).slot
        return Buffer(self.fault_slot, Layout((), (), int32)), INDEXING_OPS.index(op) + 1

    def launch(
        self,
        kernel: Any,
        programs: int,
        /,
        *leading: Any,
        joining: Joining | None = None,
        warps: int = 4,
        stages: int = 1,
        **args: Any,
    ) -> None:
        """Adds a launch. As in Triton, the body's arguments go by position and then by name.

        Grids are one-dimensional, since CUDA's other axes stop at 65,535.
        """
        if not programs:
            return
        by_position = dict(zip(kernel.arg_names[1 : 1 + len(leading)], leading, strict=True))
        args = dict(**by_position, **args)  # which raises if a name comes twice
        largest = max(_magnitude(leaf) for leaf in leaves(tuple(args.values())))
        # A multiply-add contracted across two fused ops would round differently from eager code.
        options = {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": False}
        options["enable_reflect_ftz"] = False  # or libdevice takes the tiniest numbers for zero
        wide = largest >= self.target.narrow_index_limit
        launch = Launch(kernel, (programs, 1, 1), args, kernel.writes, options, wide)
        self.launches.append(replace(launch, joining=joining) if joining else launch)


def _magnitude(argument: Any) -> int:
    """The largest index that a kernel may compute from this argument."""
    if isinstance(argument, Buffer):
        low, high = argument.layout.reach
        return max(high - low, argument.size)
    if isinstance(argument, Multiple):
        return _magnitude(argument.value)
    return abs(argument) if isinstance(argument, int) else 0
