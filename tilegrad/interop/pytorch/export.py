"""Has `torch.export` describe a module's `forward`. It runs on tensors that hold no values."""

import copy
import dataclasses
import operator
import traceback
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, free_unbacked_symbols

from ...engine.caller import warn_user
from ...engine.jit.static.probes import is_plain
from ...engine.nested import leaves
from ...engine.tensor import Tensor
from ...kernels.layout import Ints
from .decompose import with_some
from .lowering import is_users
from .omissions import noting_omissions
from .outputs import Fields
from .stand_ins import standing_in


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


def dressed(skeleton: Any, state: Mapping[str, Tensor], modes: Mapping[str, bool]) -> Any:
    """A copy, which `forward` may change, with the converted model's shapes, dtypes and modes."""
    module = copy.deepcopy(skeleton)
    for key, training in modes.items():
        module.get_submodule(key).training = training
    for key, ours in state.items():
        operator.attrgetter(key)(module).data = _blank(ours)
    return module


@contextmanager
def _state_kept(module: Any, omissions: set[str]) -> Iterator[None]:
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
            omissions.add(f"forward gives a buffer of {old.shape} another shape, which is not kept")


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
    return result if is_output(result) or is_plain(result) else None


def is_output(x: Any) -> bool:
    return isinstance(x, torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool)


def export(module: Any, arguments: Any, varying: Sequence[Collection[int]]) -> tuple[Any, Any]:
    """The exported program, which takes and gives flat tensors, and the result as it was nested."""
    results, omissions, ids = [], set[str](), set(map(id, module.parameters()))

    class Flat(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = module

        def forward(self, *tensors: Any) -> list[Any]:
            args, kwargs = with_some(Tensor, arguments, tensors)
            noting = noting_omissions(module, ids, omissions)
            with standing_in(), _state_kept(module, omissions), noting:
                result = self.model(*args, **kwargs)
            results.append(_plain_containers(result))
            if not (outputs := list(filter(is_output, leaves(results[-1])))):
                raise TypeError(
                    f"from_torch: forward returns a {type(result).__name__}, and not tensors that "
                    "are bare, or in tuples, lists, dicts or dataclasses"
                )
            return outputs

    blanks = tuple(_blank(x) for x in leaves(arguments) if isinstance(x, Tensor))
    shapes = tuple(dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in varying)
    try:
        # On a failure, torch prints the graph so far.
        with warnings.catch_warnings(record=True) as caught, redirect_stderr(StringIO()):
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
    for x in caught:
        warnings.warn_explicit(x.message, x.category, x.filename, x.lineno)
    for omission in sorted(omissions):
        warn_user(f"from_torch: {omission}")
    return exported, results[-1]


def shapes_that_fit(examples: Sequence[Any]) -> Callable[[Sequence[Ints]], bool] | None:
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
