"""Models from PyTorch. torch describes their graphs, and computes nothing."""

from collections.abc import Callable, Mapping
from typing import Any

from ...engine.caller import warn_user
from ...engine.mutation import make_state, relocate
from ...engine.tensor import Parameter, Tensor, laid_out
from ...nn import Module
from .aten import TABLE, arithmetic, images
from .aten.table import Mapped, maps
from .module import Converted
from .program import Program, Slot


def _mirror(module: Any, skeleton: Any, known: dict[int, Any]) -> Converted:
    """The same tree of members. What is shared there is shared here."""
    if id(module) in known:
        return known[id(module)]
    ours = known[id(module)] = Converted(skeleton)
    for name, x in (*module._parameters.items(), *module._buffers.items()):
        if x is not None and id(x) not in known:
            known[id(x)] = (Parameter if name in module._parameters else Tensor)(x)
            make_state(known[id(x)])
            if name in module._parameters:
                known[id(x)].requires_grad = x.requires_grad
        vars(ours)[name] = None if x is None else known[id(x)]
    if module._non_persistent_buffers_set:
        ours._transient = frozenset(module._non_persistent_buffers_set)
    for name, child in module._modules.items():
        vars(ours)[name] = None if child is None else _mirror(child, skeleton._modules[name], known)
    return ours


def _lay_out(program: Program, state: list[Tensor]) -> None:
    """Gives weights the order in memory that our layers give them, which their gradients have."""
    for step in program.steps:
        is_product = step.function in (arithmetic.addmm, TABLE["matmul"])
        if not is_product and step.function not in (images.conv, images.conv_transpose):
            continue
        weight: Slot = step.args[-1 if is_product else 1]
        if weight.index >= len(state):
            continue
        x = state[weight.index]
        if x.ndim == 2 or not is_product:
            order = (1, 0) if is_product else (0, *range(2, x.ndim), 1)
            relocate(x, laid_out(x.numpy(), order, x.device))


def from_torch(
    module: Any, example_inputs: Any = (), example_kwargs: Mapping[str, Any] | None = None
) -> Module:
    """A Module that computes what a `torch.nn.Module` does, with a copy of its weights.

        model = tilegrad.from_torch(original, (x,))
        ...  # train it as any other
        original.load_state_dict(model.state_dict())

    `example_inputs` is a tuple of arguments, one tensor, or a dict of keywords. The graph is
    captured for them at once, and again when a call has another mode or other arguments. Ops that
    are missing, and control flow that depends on data, raise `NotImplementedError`.
    """
    import torch

    from .export import skeleton_of
    from .omissions import GRADIENT_HOOKS, has_gradient_hooks

    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"from_torch: needs a torch.nn.Module, got a {type(module).__name__}")
    if has_gradient_hooks(module):
        warn_user(f"from_torch: {GRADIENT_HOOKS}")
    args, kwargs = example_inputs, dict(example_kwargs or {})
    if isinstance(example_inputs, Mapping):
        args, kwargs = (), {**example_inputs, **kwargs}
    args = tuple(args) if isinstance(args, tuple | list) else (args,)
    model = _mirror(module, skeleton_of(module), {})
    program, state, _ = model._prepare(args, kwargs)
    _lay_out(program, state)
    return model


def register_torch_op(op: Any) -> Callable[[Mapped], Mapped]:
    """Makes the decorated function stand for an op of PyTorch's in the models converted later.

        @tilegrad.register_torch_op("erfinv")  # or torch.ops.aten.erfinv
        def erfinv(x): ...

    `op` is one of `torch.ops`, one of its overloads, or the name that `from_torch` gave for it. The
    function gets the op's arguments, with tilegrad's tensors and dtypes, and returns its results.
    """
    name = op if isinstance(op, str) else str(op).replace(".", "::", 1)
    if not isinstance(op, str) and not hasattr(op, "op") and not hasattr(op, "_schema"):
        raise TypeError(f"register_torch_op: needs one of torch.ops or its name, got {op!r}")
    name = name.removeprefix("aten::").removeprefix("aten.")

    def enter(function: Mapped) -> Mapped:
        overloads = [key for key in TABLE if key.startswith(f"{name}.")]
        return maps(name, *overloads)(function)

    return enter
