"""Runs a user's script as `python SCRIPT ARGS` would."""

import argparse
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from .errors import UserError


class _Command(argparse.Action):
    """Takes the script with its arguments. As two arguments, argparse would drop a `--`."""

    def __call__(self, parser: Any, namespace: Any, words: Any, option_string: Any = None) -> None:
        words = words[words[:1] == ["--"] :]
        if not words:
            parser.error("the following arguments are required: SCRIPT")
        namespace.script, namespace.args = Path(words[0]), words[1:]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    what = "a Python file, and its own arguments"
    parser.add_argument("SCRIPT [ARGS]", nargs=argparse.REMAINDER, action=_Command, help=what)


def check_exists(script: Path) -> None:
    if not script.is_file():
        raise UserError(f"{script} {'is not a file' if script.exists() else 'does not exist'}")


def run_script(script: Path, args: list[str]) -> int:
    """Returns the script's exit status. An exception is printed from the script's own frame on."""
    sys.argv = [str(script), *args]
    sys.path.insert(0, str(script.resolve().parent))
    # runpy would take the module away again, while the script's threads and exit hooks need it.
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__file__ = path = str(script.absolute())
    try:
        exec(compile(script.read_bytes(), path, "exec"), vars(main))
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != path:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 1
    return 0
