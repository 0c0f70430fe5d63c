"""Modules: layers that hold their parameters."""

from . import init
from .activation import GELU, LeakyReLU, PReLU, ReLU, Sigmoid, SiLU, Softmax, Tanh
from .attention import MultiHeadAttention
from .batch_norm import BatchNorm1d, BatchNorm2d
from .containers import Flatten, Identity, Sequential
from .conv import Conv2d
from .dropout import Dropout
from .embedding import Embedding
from .layer_norm import GroupNorm, InstanceNorm, LayerNorm, RMSNorm
from .linear import Linear
from .module import Module
from .pool import AvgPool2d, MaxPool2d

__all__ = [
    "GELU",
    "AvgPool2d",
    "BatchNorm1d",
    "BatchNorm2d",
    "Conv2d",
    "Dropout",
    "Embedding",
    "Flatten",
    "GroupNorm",
    "Identity",
    "InstanceNorm",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "MaxPool2d",
    "Module",
    "MultiHeadAttention",
    "PReLU",
    "RMSNorm",
    "ReLU",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Tanh",
    "init",
]
