"""The embedding layer."""

from typing import Any, Self

from ..engine.ops.arguments import as_shape, tensor_argument
from ..engine.ops.gather import as_padding_row, embedding
from ..engine.ops.random import global_rng
from ..engine.tensor import Parameter, Tensor
from .module import Module


class Embedding(Module):
    """A table of vectors, chosen by integers: (...) -> (..., embedding_dim).

    The weight is (num_embeddings, embedding_dim), and starts standard normal or as
    `initial_weight`. The row `padding_idx` starts at zero and is not trained, and with `freeze`
    none is. For `max_norm` and `norm_type`, see `F.embedding`.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float | None = None,
        initial_weight: Any = None,
        freeze: bool = False,
        *,
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        shape = self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        as_shape("Embedding", shape)
        self.padding_idx = as_padding_row("Embedding", padding_idx, num_embeddings)
        self.max_norm, self.norm_type = max_norm, norm_type
        if initial_weight is None:
            initial_weight = global_rng.normal(size=shape)
            if padding_idx is not None:
                initial_weight[padding_idx] = 0.0
        self.weight = Parameter(initial_weight)
        self.weight.requires_grad = not freeze
        if self.weight.shape != shape:
            raise ValueError(
                f"Embedding: initial_weight must have the shape {shape}, got {self.weight.shape}"
            )

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Any,
        freeze: bool = True,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float | None = None,
    ) -> Self:
        """A layer with a copy of this (num_embeddings, embedding_dim) table, frozen by default."""
        table = tensor_argument(embeddings)
        if table.ndim != 2:
            raise ValueError(f"Embedding.from_pretrained: needs a matrix, got {table.shape}")
        return cls(len(table), table.shape[1], padding_idx, max_norm, norm_type, table, freeze)

    def forward(self, x: Tensor) -> Tensor:
        return embedding(x, self.weight, self.padding_idx, self.max_norm, self.norm_type)

    def _settings(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}"
