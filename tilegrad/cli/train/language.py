"""The task of predicting the next byte of a text."""

import hashlib
import json
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ... import Tensor
from ... import functional as F
from ...data import DeviceLoader
from ...data.limits import read_fitting
from ...data.resident_loader import ResidentLoader
from ...models import WORKLOADS
from ...nn import Module
from ...random import RNG
from .networks import build_network, output_of
from .settings import TABLE_OPTIONS, Settings

_LEAST_BYTES = 20  # the tenth that is held out needs a byte and the one after it
SAMPLE_BYTES = 300
(CONTEXT,), BYTES = WORKLOADS["gpt"].shape, WORKLOADS["gpt"].classes

_MARKED = "utf-8-sig", "utf-16", "utf-32"  # the encodings that a file's first bytes name


def read_text(path: Path) -> bytes:
    """A file's text in UTF-8 with plain line ends. An unknown encoding is left as it is."""
    try:
        data = read_fitting(path, 8)
        # The standard library's one reader of byte order marks. Its guesses without one are JSON's.
        if (encoding := json.detect_encoding(data)) in _MARKED:
            data = data.decode(encoding).encode()
    except OSError as error:
        reason = f"cannot read {path}: {error.strerror}"
        raise ValueError(f"gpt needs a text file, but {reason}") from None
    except UnicodeError as error:
        raise ValueError(f"{path} is truncated or damaged: {error}") from None
    if b"\0" in data:
        raise ValueError(
            f"gpt needs a text file, but {path} holds zero bytes: unpack it, or save it as UTF-8"
        )
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def _windows(text: np.ndarray, context: int) -> tuple[np.ndarray, np.ndarray]:
    """Stretches of the text, side by side, and the same a byte further on."""
    length = min(context, len(text) - 1)
    windows = sliding_window_view(text, length + 1)[::length]
    return windows[:, :-1], windows[:, 1:]


class Language:
    """Is to a text what `Supervised` is to samples. The last tenth of the text is held out."""

    def __init__(self, settings: Settings) -> None:
        if not settings.data:
            raise ValueError(f"{settings.model} needs a text file: --data FILE")
        data = read_text(Path(settings.data))
        if len(data) < _LEAST_BYTES:
            raise ValueError(
                f"{settings.data} has {len(data)} bytes of text, and needs {_LEAST_BYTES} or more"
            )
        settings.refuse("text", *TABLE_OPTIONS, "test", "task", "image_size", "augment")
        self.fingerprint = hashlib.sha256(data).hexdigest()
        cut = len(data) - len(data) // 10
        self.summary = [f"{cut:,} training and {len(data) - cut:,} test bytes of text"]
        try:
            data.decode()
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            self.summary.append(f"line {line:,} is not UTF-8: its bytes are learnt as they are")
        parts = np.split(np.frombuffer(data, np.uint8), [cut])
        train, test = (_windows(part, CONTEXT) for part in parts)
        self.batch_size = size = min(settings.batch_size, len(train[0]))
        self.batches = ResidentLoader(*train, batch_size=size)
        self._test, self._tests = DeviceLoader(*test, batch_size=size, shuffle=False), len(test[0])
        self._prompt, self._settings = train[0][0], settings

    def network(self) -> Module:
        return text_network(self._settings)

    def loss(self, model: Module, batch: tuple[Tensor, ...]) -> Tensor:
        tokens, following = batch
        return F.cross_entropy(text_logits(model, tokens), following, axis=-1)

    def evaluate(self, model: Module) -> dict[str, float]:
        total = sum(self.loss(model, batch) * len(batch[0]) for batch in self._test)
        return {"test_loss": float(total) / self._tests}

    def report(self, model: Module) -> dict[str, bytes]:
        return {}

    def preprocessing(self) -> dict[str, np.ndarray]:
        return {}

    def sample(self, model: Module) -> str:
        """How the model goes on from the start of the text."""
        return continued(model, self._prompt.tobytes(), SAMPLE_BYTES, self._settings.seed)


def text_network(settings: Settings) -> Module:
    example = F.zeros((2, CONTEXT), "int32")
    return build_network(settings.model, example, BYTES, settings.seed)


def text_logits(model: Module, tokens: Tensor) -> Tensor:
    return output_of(model, tokens.astype("int32"), (tokens.shape[1], BYTES))


def continued(model: Module, prompt: bytes, length: int, seed: int) -> str:
    """`length` bytes that the model draws after the prompt."""
    rng, window, drawn = RNG(seed), Tensor([list(prompt[-CONTEXT:])], "int32"), []
    for _ in range(length):
        drawn.append(rng.multinomial(F.softmax(text_logits(model, window)[:, -1]), 1))
        window = F.concat([window[:, 1 - CONTEXT :], drawn[-1]], 1)
    return bytes(F.concat(drawn).flatten().tolist()).decode(errors="replace")
