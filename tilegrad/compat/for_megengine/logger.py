"""MegEngine's loggers, which print to standard error, and also to a file if one is set."""

import logging
import os
from typing import Any, TextIO

_TAGS = {logging.DEBUG: "DBG ", logging.WARNING: "WRN ", logging.ERROR: "ERR "}

_loggers: list[logging.Logger] = []
_level: int | str = os.environ.get("MEGENGINE_LOGGING_LEVEL", "INFO").upper()


class MegEngineLogFormatter(logging.Formatter):
    """It also writes the file, so that a program's subclass of it does."""

    log_fout: TextIO | None = None

    def format(self, record: logging.LogRecord) -> str:
        time = self.formatTime(record, self.datefmt)
        text = _TAGS.get(record.levelno, "") + super().format(record)
        if self.log_fout:
            place = f"{record.lineno}@{record.filename}:{record.name}"
            print(f"[{time} {place}] {text}", file=self.log_fout, flush=True)
        return f"{time} {text}"


def get_logger(name: str | None = None, formatter: Any = MegEngineLogFormatter) -> logging.Logger:
    """The logger of this name, which prints from the level INFO up."""
    logger = logging.getLogger(name)
    if logger not in _loggers:
        handler = logging.StreamHandler()
        handler.setFormatter(formatter(datefmt="%d %H:%M:%S"))
        logger.handlers[:], logger.propagate = [handler], False
        logger.setLevel(_level)
        _loggers.append(logger)
    return logger


def set_log_file(fout: Any, mode: str = "a") -> None:
    """Copies what is logged from now on to a path or an open file. None stops that."""
    if isinstance(fout, str | os.PathLike):
        fout = open(fout, mode, encoding="utf-8")  # noqa: SIM115  (it lasts as long as the program)
    MegEngineLogFormatter.log_fout = fout


def set_log_level(level: int | str, update_existing: bool = True) -> int | str:
    """Sets the level of new loggers, and by default of all. Returns the one before."""
    global _level
    before, _level = _level, level
    for logger in _loggers if update_existing else ():
        logger.setLevel(level)
    return before


def enable_debug_log() -> None:
    """The same as `set_log_level(logging.DEBUG)`."""
    set_log_level(logging.DEBUG)


LOGGING = MegEngineLogFormatter, get_logger, set_log_file, set_log_level, enable_debug_log
