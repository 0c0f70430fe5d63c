"""Has `torch.export` describe a module's `forward`. It runs on tensors that hold no values."""

import copy
import dataclasses
import operator
import traceback
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, free_unbacked_symbols

from ...engine.caller import warn_user
from ...engine.device.base import Device
from ...engine.jit.guards import is_plain
from ...engine.nested import leaves, map_leaves, with_leaves
from ...engine.tensor import Tensor
from ...kernels.layout import Ints
from . import passes
from .lowering import Lowering, is_users
from .outputs import Fields
from .program import Program, Slot, Step, slots_in
from .stand_ins import standing_in
from .writes import Variable


def skeleton_of(module: Any) -> Any:
    """A copy whose parameters and buffers are empty, and whose other tensors are on the host."""
    known = {id(x): torch.empty(0) for x in module.buffers()}
    for p in module.parameters():
        known[id(p)] = torch.nn.Parameter(torch.empty(0), p.requires_grad)
    for x in leaves([[*vars(part).values()] for part in module.modules()]):
        if isinstance(x, torch.Tensor) and id(x) not in known:
            known[id(x)] = x.detach().to("cpu", copy=True)
    return copy.deepcopy(module, known)


def _blank(x: Tensor) -> Any:
    """PyTorch wants int64 wherever our indices are int32."""
    return torch.empty(x.shape, dtype=getattr(torch, x.dtype.name.replace("int32", "int64")))


@contextmanager
def _dressed(
    skeleton: Any, state: Mapping[str, Tensor], modes: Mapping[str, bool]
) -> Iterator[None]:
    """Gives a skeleton the shapes, dtypes and modes of the converted model."""
    tensors = [operator.attrgetter(key)(skeleton) for key in state]
    for key, training in modes.items():
        skeleton.get_submodule(key).training = training
    for tensor, ours in zip(tensors, state.values(), strict=True):
        tensor.data = _blank(ours)
    try:
        yield
    finally:
        for tensor in tensors:
            tensor.data = torch.empty(0)


@contextmanager
def _buffers_kept(module: Any, doubts: set[str]) -> Iterator[None]:
    """Turns `self.buffer = value` into a write to that buffer, which the graph then shows."""
    before = [(part, dict(part._buffers)) for part in module.modules()]
    yield
    replaced = [
        (old, new.clone())
        for part, buffers in before
        for name, old in buffers.items()
        if (new := part._buffers.get(name)) is not old and new is not None and old is not None
    ]
    for part, buffers in before:
        part._buffers.update(buffers)
    for old, new in replaced:
        if old.shape == new.shape:
            old.copy_(new.detach())
        else:
            doubts.add(f"forward gives a buffer of {old.shape} another shape, which is not kept")


def _plain_containers(result: Any) -> Any:
    """A model's result in containers that can hold our tensors. Other objects become None."""
    if dataclasses.is_dataclass(result) and not isinstance(result, type):
        fields = ((x.name, getattr(result, x.name)) for x in dataclasses.fields(result))
        return Fields({name: _plain_containers(x) for name, x in fields if x is not None})
    if isinstance(result, Mapping):
        return {key: _plain_containers(x) for key, x in result.items()}
    if isinstance(result, tuple | list):
        make = getattr(result, "_make", tuple if isinstance(result, tuple) else list)
        return make(map(_plain_containers, result))
    return result if _is_output(result) or is_plain(result) else None


def _is_output(x: Any) -> bool:
    return isinstance(x, torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool)


def _export(skeleton: Any, arguments: Any, varying: Sequence[Collection[int]]) -> tuple[Any, Any]:
    """The exported program, which takes and gives flat tensors, and the result as it was nested."""
    results, doubts = [], set[str]()

    class Flat(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = skeleton

        def forward(self, *tensors: Any) -> list[Any]:
            given = iter(tensors)
            args, kwargs = map_leaves(
                lambda x: next(given) if isinstance(x, Tensor) else x, arguments
            )
            with standing_in(doubts), _buffers_kept(self.model, doubts):
                result = self.model(*args, **kwargs)
            results.append(_plain_containers(result))
            if not (outputs := list(filter(_is_output, leaves(results[-1])))):
                raise TypeError(
                    f"from_torch: forward returns a {type(result).__name__}, and not tensors that "
                    "are bare, or in tuples, lists, dicts or dataclasses"
                )
            return outputs

    blanks = tuple(_blank(x) for x in leaves(arguments) if isinstance(x, Tensor))
    shapes = tuple(dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in varying)
    try:
        # On a failure, torch prints the graph so far.
        with (
            warnings.catch_warnings(),
            redirect_stderr(StringIO()),
            torch.inference_mode(False),
            torch.enable_grad(),
        ):
            warnings.filterwarnings("ignore", ".*_flat_weights")  # nn.LSTM's own bookkeeping
            exported = torch.export.export(
                Flat(), blanks, dynamic_shapes=(shapes,) if any(shapes) else None, strict=False
            )
    except GuardOnDataDependentSymNode as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [x for x in frames if is_users(x.filename) and x.name != "__call__"]
        line = (own or [x for x in frames if x.name == "forward"])[-1]
        raise NotImplementedError(
            f"from_torch: {line.filename}:{line.lineno}: {line.line}\nmakes control flow or a "
            "shape depend on a tensor's values, which one graph cannot follow: compute both ways "
            "and choose with torch.where, or decide outside the module"
        ) from None
    for doubt in sorted(doubts):
        warn_user(f"from_torch: {doubt}")
    return exported, results[-1]


def _fits(examples: Sequence[Any]) -> Callable[[Sequence[Ints]], bool] | None:
    """Tells the input shapes that meet all that torch assumed of these symbolic ones."""
    sizes = [n for x in examples for n in x.shape]
    if not (symbolic := [n for n in sizes if isinstance(n, torch.SymInt)]):
        return None
    facts = symbolic[0].node.shape_env
    terms = [n.node.expr if isinstance(n, torch.SymInt) else sympy.Integer(n) for n in sizes]
    checks = [x.expr for x in facts.guards]
    checks += [x.expr for some in facts.deferred_runtime_asserts.values() for x in some]
    checks = [x for x in map(facts.replace, checks) if not free_unbacked_symbols(x)]
    ranges = {x: facts.var_to_range[x] for x in terms if x.is_Symbol}

    def fits(shapes: Sequence[Ints]) -> bool:
        pairs = list(zip(terms, (sympy.Integer(n) for shape in shapes for n in shape), strict=True))
        known = {term: n for term, n in pairs if term.is_Symbol}
        return (
            all(term.xreplace(known) == n for term, n in pairs)
            and all(n in ranges[term] for term, n in known.items())
            and all(check.xreplace(known) == sympy.true for check in checks)
        )

    return fits


def _check_complete(steps: Sequence[Step], skeleton: Any) -> None:
    users: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for step in steps:
        if step.function is None:
            key = step.origin.calls[-1][1] if step.origin.calls else ""
            kind = type(skeleton.get_submodule(key)).__name__
            users[step.name][f"{key} ({kind})" if key else kind] = None
    if users:
        lines = [f"  {name}, in {', '.join(modules)}" for name, modules in sorted(users.items())]
        raise NotImplementedError(
            "\n".join(["from_torch: tilegrad lacks these ops:", *lines])
            + "\nWrite each in tilegrad's functions, under @tilegrad.register_torch_op(name)"
        )


def capture(
    skeleton: Any,
    state: Mapping[str, Tensor],
    modes: Mapping[str, bool],
    arguments: Any,
    varying: Sequence[Collection[int]],
    device: Device,
) -> Program:
    """The program for (args, kwargs). `varying` has each input's axes that may take other sizes."""
    with _dressed(skeleton, state, modes):
        exported, result = _export(skeleton, arguments, varying)
    lowering = Lowering(modes.keys() - {""}, len(state) + len(varying), device)
    by_tensor: dict[Tensor, Variable] = {}  # tied keys share one
    for index, x in enumerate(state.values()):
        by_tensor.setdefault(x, Variable(Slot(index, False), role="state"))
    inputs = (Variable(Slot(len(state) + i), role="input") for i in range(len(varying)))
    operands, examples = [], []
    placeholders = exported.graph.find_nodes(op="placeholder")
    for spec, node in zip(exported.graph_signature.input_specs, placeholders, strict=True):
        if spec.target is None:
            operands.append(next(inputs))
            examples.append(node.meta["val"])
        elif (key := spec.target.removeprefix("model.")) in state:
            operands.append(by_tensor[state[key]])
        else:
            operands.append(lowering.constant(exported.constants[spec.target]))
    outputs = iter(lowering.graph(exported.graph_module, operands))
    values = [next(outputs) if _is_output(y) else y for y in leaves(result)]
    result = with_leaves(
        result, [lowering.read(y) if isinstance(y, Variable) else y for y in values]
    )
    steps = passes.pack_attention(passes.count_in_batch_norm(lowering.steps))
    steps = passes.without_dead(steps, slots_in(result))
    _check_complete(steps, skeleton)
    return Program(steps, lowering.constants, result, next(lowering.indices), _fits(examples))
