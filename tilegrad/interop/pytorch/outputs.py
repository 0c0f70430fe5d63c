"""What a converted model gives back, where PyTorch's own containers cannot hold our tensors."""

from typing import Any

import numpy as np

from ...engine.nested import map_leaves


class Fields(dict[str, Any]):
    """Stands for a dataclass, as transformers returns: `out.loss`, `out["loss"]` or `out[0]`."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the output has no {name}: it has {', '.join(self)}")
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else tuple(self.values())[key]


class StateArray(np.ndarray):
    """An array of `state_dict()`, which PyTorch's `load_state_dict` takes as it is."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        import torch

        def as_torch(x: Any) -> Any:
            if not isinstance(x, StateArray):
                return x
            return torch.from_numpy(np.array(x, np.float32 if x.dtype.kind == "V" else None))

        args, kwargs = map_leaves(as_torch, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A pickle holds a plain array, which needs no tilegrad to load."""
        return np.asarray(self).__reduce_ex__(protocol)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        """What is computed from it is a plain array."""
        return array[()] if return_scalar else np.asarray(array)
