"""MindSpore's `nn`: cells, losses and optimizers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

from ... import Parameter, Tensor, nn, optim
from ... import functional as F
from ...engine.ops.arguments import as_pair
from ...engine.ops.conv import padding_pairs
from ...engine.ops.hooks import Handle
from ..mirror import defined_in
from . import value_and_grad


def _call_reversed(hook: Callable[..., Any], cell: Cell, dxs: Any, dys: Any) -> Any:
    return hook(f"{type(cell).__name__}({id(cell)})", dys, dxs)


class Cell(nn.Module):
    """A module that computes in `construct`. It starts in evaluation mode."""

    training = False

    def __init__(self, auto_prefix: bool = True, flags: Any = None) -> None:
        """It does not call the `__init__` of a subclass's other bases."""

    def construct(self, *args: Any, **kwargs: Any) -> Any:
        """What the cell computes."""
        raise NotImplementedError(f"{type(self).__name__} does not define construct")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.construct(*args, **kwargs)

    def _add_guards(self, guards: Any, name: str) -> None:
        guards.named.add("construct")
        super()._add_guards(guards, name)

    def _attributes(self) -> list[tuple[str, Any]]:
        """MindSpore's order of parameters: a cell's own and then its cells', as they were set."""
        return sorted(vars(self).items(), key=lambda item: not isinstance(item[1], Tensor))

    def set_train(self, mode: bool = True) -> Self:
        """The same as `train`."""
        return self.train(mode)

    def set_grad(self, requires_grad: bool = True) -> Self:
        """Has no effect, since a gradient runs its own forward."""
        return self

    def get_parameters(self, expand: bool = True) -> Iterator[Parameter]:
        """All the parameters, trainable or not."""
        return iter(self.parameters(expand))

    def trainable_params(self, recurse: bool = True) -> list[Parameter]:
        """The parameters that are not frozen."""
        return [p for p in self.parameters(recurse) if p.requires_grad]

    def register_backward_hook(self, hook: Callable[..., Any]) -> Handle:
        """Calls `hook(cell_id, grads_of_outputs, grads_of_inputs)`. A result replaces the last."""
        return super().register_backward_hook(functools.partial(_call_reversed, hook))

    cells = nn.Module.children
    parameters_and_names = nn.Module.named_parameters


class SequentialCell(nn.Sequential, Cell):
    """Applies cells one after another. Takes them one by one, in a list or in a dict."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*(args[0] if len(args) == 1 and isinstance(args[0], list) else args))

    def append(self, cell: Cell) -> None:
        """Adds a cell at the end."""
        self._append(cell)


class CellList(SequentialCell):
    """Holds cells as a list does."""


_INITIALISERS: dict[str, Callable[[Tensor], None]] = {
    "normal": functools.partial(nn.init.normal_, std=0.01),
    "zeros": nn.init.zeros_,
    "ones": nn.init.ones_,
    "xavier_uniform": nn.init.xavier_uniform_,
    "he_uniform": nn.init.msra_uniform_,
    "he_normal": nn.init.msra_normal_,
}


def _initialise(parameter: Parameter | None, init: Any) -> None:
    if parameter is None or init is None:
        return
    if isinstance(init, str):
        _chosen("initialiser", _INITIALISERS, init)(parameter)
    else:
        parameter.set_value(init)


def _chosen(what: str, choices: dict[str, Any], name: str) -> Any:
    if name.lower() not in choices:
        raise NotImplementedError(
            f"the {what} {name!r} is not supported by tilegrad: use one of {', '.join(choices)}"
        )
    return choices[name.lower()]


class ReLU(nn.ReLU, Cell):
    """max(x, 0)."""


class Sigmoid(nn.Sigmoid, Cell):
    """1 / (1 + exp(-x))."""


class Tanh(nn.Tanh, Cell):
    """tanh(x)."""


class SiLU(nn.SiLU, Cell):
    """x sigmoid(x)."""


class GELU(nn.GELU, Cell):
    """GELU, by default in its tanh form."""

    def __init__(self, approximate: bool = True) -> None:
        super().__init__(approximate="tanh" if approximate else "none")


class LeakyReLU(nn.LeakyReLU, Cell):
    """x where it is positive, and x * alpha elsewhere."""

    def __init__(self, alpha: float = 0.2) -> None:
        super().__init__(alpha)


class Dropout(nn.Dropout, Cell):
    """Dropout, by the share that is kept, or by the share `p` that is dropped."""

    def __init__(self, keep_prob: float = 0.5, p: float | None = None) -> None:
        super().__init__(1 - keep_prob if p is None else p)


class Embedding(Cell):
    """The rows of `embedding_table` that integers name."""

    def __init__(
        self, vocab_size: int, embedding_size: int, *, embedding_table: Any = "normal"
    ) -> None:
        self.embedding_table = Parameter(F.zeros((vocab_size, embedding_size)))
        _initialise(self.embedding_table, embedding_table)

    def construct(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self.embedding_table)


class LayerNorm(Cell):
    """Normalises the last axes, whose sizes are `normalized_shape`, with `gamma` and `beta`."""

    def __init__(self, normalized_shape: Any, *, epsilon: float = 1e-7) -> None:
        self.gamma = Parameter(F.ones(normalized_shape))
        self.beta, self.epsilon = Parameter(F.zeros(normalized_shape)), epsilon

    def construct(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.gamma.shape, True, self.gamma, self.beta, self.epsilon)


class Flatten(nn.Flatten, Cell):
    """Merges all axes but the first."""


class Softmax(nn.Softmax, Cell):
    """Softmax, by default along the last axis."""

    def __init__(self, axis: int = -1) -> None:
        super().__init__(axis)


class Dense(Cell):
    """activation(x @ weight.T + bias)."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        weight_init: Any = "normal",
        bias_init: Any = "zeros",
        has_bias: bool = True,
        activation: Any = None,
    ) -> None:
        layer = nn.Linear(in_channels, out_channels, has_bias)
        self.weight, self.bias = layer.weight, layer.bias
        _initialise(self.weight, weight_init)
        _initialise(self.bias, bias_init)
        named = {cell.__name__.lower(): cell for cell in (ReLU, Sigmoid, Tanh, Softmax)}
        is_name = isinstance(activation, str)
        self.activation = _chosen("activation", named, activation)() if is_name else activation

    def construct(self, x: Tensor) -> Tensor:
        y = F.linear(x, self.weight, self.bias)
        return y if self.activation is None else self.activation(y)


def _same_padding(x: Tensor, size: Any, stride: Any, dilation: Any = (1, 1)) -> list[int]:
    """Top, bottom, left and right, for ceil(n / stride) outputs. The odd one goes at the end."""
    pairs = padding_pairs("same", "same", x.shape[2:], size, stride, dilation)
    return [side for pair in pairs for side in pair]


def _padded(x: Tensor, sides: Sequence[int], value: float) -> Tensor:
    return F.pad(x, [(0, 0), (0, 0), sides[:2], sides[2:]], constant_value=value)


class Conv2d(Cell):
    """A convolution. `pad_mode` is "same", "valid" or "pad", which alone reads `padding`."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        pad_mode: str = "same",
        padding: Any = 0,
        dilation: Any = 1,
        group: int = 1,
        has_bias: bool = False,
        weight_init: Any = "normal",
        bias_init: Any = "zeros",
    ) -> None:
        sides = [padding] * 4 if isinstance(padding, int) else list(padding)
        if len(sides) != 4 or min(sides) < 0 or (any(sides) and pad_mode != "pad"):
            raise ValueError(
                'Conv2d: padding needs pad_mode="pad", and is one size or (top, bottom, left, '
                f"right), got {padding} with {pad_mode!r}"
            )
        self._sides = _chosen("pad_mode", {"same": None, "valid": sides, "pad": sides}, pad_mode)
        window = kernel_size, stride, 0, dilation
        layer = nn.Conv2d(in_channels, out_channels, *window, group, has_bias)
        self.weight, self.bias = layer.weight, layer.bias
        self.stride, self.dilation, self.group = layer.stride, layer.dilation, group
        _initialise(self.weight, weight_init)
        _initialise(self.bias, bias_init)

    def construct(self, x: Tensor) -> Tensor:
        sides = self._sides or _same_padding(x, self.weight.shape[2:], self.stride, self.dilation)
        if sides[::2] != sides[1::2]:
            x, sides = _padded(x, sides, 0.0), [0] * 4
        window = self.stride, sides[::2], self.dilation
        return F.conv2d(x, self.weight, self.bias, *window, self.group)


class _Pool(Cell):
    def __init__(self, kernel_size: Any = 1, stride: Any = 1, pad_mode: str = "valid") -> None:
        self.kernel_size = as_pair(type(self).__name__, "kernel_size", kernel_size)
        self.stride = as_pair(type(self).__name__, "stride", stride)
        self._same = _chosen("pad_mode", {"valid": False, "same": True}, pad_mode)

    def _pool(self, pool: Callable[..., Tensor], x: Tensor, outside: float) -> Tensor:
        if self._same:
            x = _padded(x, _same_padding(x, self.kernel_size, self.stride), outside)
        return pool(x, self.kernel_size, self.stride)


class MaxPool2d(_Pool):
    """The maximum of each window. The stride defaults to 1."""

    def construct(self, x: Tensor) -> Tensor:
        return self._pool(F.max_pool2d, x, -float("inf"))


class AvgPool2d(_Pool):
    """The mean of each window, without its padding. The stride defaults to 1."""

    def construct(self, x: Tensor) -> Tensor:
        y = self._pool(F.avg_pool2d, x, 0.0)
        return y / self._pool(F.avg_pool2d, F.ones_like(x[:1, :1]), 0.0) if self._same else y


class BatchNorm2d(Cell):
    """Batch normalisation with `gamma`, `beta`, `moving_mean` and `moving_variance`."""

    def __init__(
        self, num_features: int, eps: float = 1e-5, momentum: float = 0.9, affine: bool = True
    ) -> None:
        self.eps, self.momentum = eps, momentum
        self.moving_mean = Parameter(F.zeros(num_features))
        self.moving_variance = Parameter(F.ones(num_features))
        self.gamma, self.beta = Parameter(F.ones(num_features)), Parameter(F.zeros(num_features))
        self.moving_mean.requires_grad = self.moving_variance.requires_grad = False
        self.gamma.requires_grad = self.beta.requires_grad = affine

    def construct(self, x: Tensor) -> Tensor:
        tensors = self.moving_mean, self.moving_variance, self.gamma, self.beta
        return F.batch_norm(x, *tensors, self.training, self.momentum, self.eps)


class BatchNorm1d(BatchNorm2d):
    """As `BatchNorm2d`, for (N, C) or (N, C, L)."""


class _Loss(Cell):
    def __init__(self, reduction: str = "mean") -> None:
        self.reduction = reduction


class MSELoss(_Loss):
    """(logits - labels) ** 2."""

    def construct(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.square_loss(logits, labels, self.reduction)


class L1Loss(_Loss):
    """|logits - labels|."""

    def construct(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.l1_loss(logits, labels, self.reduction)


class CrossEntropyLoss(_Loss):
    """Cross-entropy of logits, against class numbers or probabilities."""

    def __init__(
        self, *, ignore_index: int = -100, reduction: str = "mean", label_smoothing: float = 0.0
    ) -> None:
        super().__init__(reduction)
        self.ignore_index, self.label_smoothing = ignore_index, label_smoothing

    def construct(self, logits: Tensor, labels: Tensor) -> Tensor:
        settings = self.label_smoothing, self.reduction, self.ignore_index
        return F.cross_entropy(logits, labels, 1, True, *settings)


class SoftmaxCrossEntropyWithLogits(CrossEntropyLoss):
    """As `CrossEntropyLoss`, by default with one loss a sample. `sparse` follows the labels."""

    def __init__(self, sparse: bool = False, reduction: str = "none") -> None:
        super().__init__(reduction=reduction)

    def construct(self, logits: Tensor, labels: Tensor) -> Tensor:
        one_hot = labels.shape == logits.shape
        return super().construct(logits, labels.astype(logits.dtype) if one_hot else labels)


class _Optimizer:
    """Is called with a gradient for each of its `parameters`."""

    def __init__(self, optimizer: optim.Optimizer) -> None:
        self._optimizer = optimizer
        self.parameters = tuple(p for group in optimizer.param_groups for p in group["params"])

    @property
    def learning_rate(self) -> float:
        """The first group's rate. Setting it sets every group's."""
        return float(self._optimizer.param_groups[0]["lr"])

    @learning_rate.setter
    def learning_rate(self, rate: Any) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = float(rate)

    def __call__(self, gradients: Sequence[Tensor]) -> None:
        if len(gradients) != len(self.parameters):
            raise ValueError(
                f"{type(self).__name__}: needs {len(self.parameters)} gradients, "
                f"got {len(gradients)}"
            )
        for parameter, grad in zip(self.parameters, gradients, strict=True):
            parameter.grad = grad
        self._optimizer.step().clear_grad()


class SGD(_Optimizer):
    """Stochastic gradient descent."""

    def __init__(
        self,
        params: Any,
        learning_rate: float = 0.1,
        momentum: float = 0.0,
        *,
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        super().__init__(optim.SGD(params, learning_rate, momentum, nesterov, weight_decay))


class Momentum(_Optimizer):
    """Stochastic gradient descent with momentum."""

    def __init__(
        self,
        params: Any,
        learning_rate: float,
        momentum: float,
        weight_decay: float = 0.0,
        *,
        use_nesterov: bool = False,
    ) -> None:
        super().__init__(optim.SGD(params, learning_rate, momentum, use_nesterov, weight_decay))


class Adam(_Optimizer):
    """Adam."""

    def __init__(
        self,
        params: Any,
        learning_rate: float = 1e-3,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-8,
        *,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(optim.Adam(params, learning_rate, (beta1, beta2), eps, weight_decay))


class WithLossCell(Cell):
    """loss_fn(backbone(data), label)."""

    def __init__(self, backbone: Cell, loss_fn: Cell) -> None:
        self.backbone_network, self._loss_fn = backbone, loss_fn

    def construct(self, data: Tensor, label: Tensor) -> Any:
        return self._loss_fn(self.backbone_network(data), label)


class TrainOneStepCell(Cell):
    """Computes the loss that `network` gives, makes a step of `optimizer`, and returns the loss."""

    def __init__(self, network: Cell, optimizer: _Optimizer) -> None:
        self.network, self.optimizer = network, optimizer

    def construct(self, *inputs: Any) -> Any:
        loss, grads = value_and_grad(self.network, None, self.optimizer.parameters)(*inputs)
        self.optimizer(grads)
        return loss


__all__ = list(defined_in(__name__))
