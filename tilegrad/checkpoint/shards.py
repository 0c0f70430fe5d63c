"""Weights in several files, with an index in JSON whose `weight_map` gives each tensor's file."""

import codecs
import errno
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

_WEIGHTS = ("*.safetensors.index.json", "*.safetensors", "*.bin.index.json", "pytorch_model.bin")


def find_weights(folder: Path) -> Path:
    for pattern in _WEIGHTS:
        found = sorted(x for x in folder.glob(pattern) if not x.name.startswith("."))
        if len(found) > 1:
            names = ", ".join(x.name for x in found)
            raise ValueError(f"cannot load {folder}: it holds {names}: name one, or their index")
        if found:
            return found[0]
    raise IsADirectoryError(errno.EISDIR, "Is a directory with no weights in it", str(folder))


def is_index(data: bytes) -> bool:
    return data[:64].removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{")


def read_shards(name: str, index: bytes, read: Callable[[Path], Any]) -> dict[str, Any]:
    try:
        places = {key: Path(file) for key, file in json.loads(index)["weight_map"].items()}
    except (ValueError, RecursionError) as error:
        raise ValueError(f"cannot load {name}: it is truncated or damaged JSON: {error}") from None
    except (KeyError, TypeError, AttributeError):
        raise ValueError(
            f"cannot load {name}: it is JSON, but has no weight_map of files"
        ) from None
    folder, files = Path(name).expanduser().parent, sorted(set(places.values()))
    for file in files:
        if file.is_absolute() or ".." in file.parts:
            raise ValueError(f"cannot load {name}: it names {file}, which is outside its folder")
        if not (folder / file).is_file():
            raise ValueError(f"cannot load {name}: its part {folder / file} is missing")
    shards = {file: read(folder / file) for file in files}
    for key, file in places.items():
        if not isinstance(shards[file], dict) or key not in shards[file]:
            raise ValueError(f"cannot load {name}: it places {key} in {file}, which lacks it")
    return {key: shards[file][key] for key, file in places.items()}
