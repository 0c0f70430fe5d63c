"""Makes a program of a PyTorch module: exports it, lowers the graph, and runs the passes."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from operator import attrgetter
from typing import Any

import torch

from ...engine.device.base import Device
from ...engine.nested import leaves, with_leaves
from ...engine.tensor import Tensor
from . import passes
from .export import dressed, export, is_output, shapes_that_fit
from .folding import fold_constants
from .lowering import Lowering, memory_of
from .patterns import fuse_formulas, share_heads
from .program import Program, Slot, Step, slots_in
from .writes import Variable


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
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
        module = dressed(skeleton, state, modes)
        # torch takes a member for a constant if `forward` finds it in a plain list or dict.
        members = {memory_of(attrgetter(key)(module)): x for key, x in state.items()}
        exported, result = export(module, arguments, varying)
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
            value = exported.constants[spec.target]
            member = members.get(memory_of(value))
            operands.append(lowering.constant(value) if member is None else by_tensor[member])
    outputs = iter(lowering.graph(exported.graph_module, operands))
    values = [next(outputs) if is_output(y) else y for y in leaves(result)]
    values = [lowering.read(y) if isinstance(y, Variable) else y for y in values]
    result = with_leaves(result, values)
    steps = fuse_formulas(passes.count_in_batch_norm(lowering.steps))
    _check_complete(steps := passes.without_dead(steps, slots_in(result)), skeleton)
    steps = passes.pack_attention(share_heads(fold_constants(steps, lowering.constants)))
    steps = passes.without_dead(steps, slots_in(result))
    used = {x.index for x in slots_in([result, [step.reads for step in steps]])}
    constants = {index: x for index, x in lowering.constants.items() if index in used}
    return Program(steps, constants, result, next(lowering.indices), shapes_that_fit(examples))
