"""Makes a public module's `__all__` from its imports, so that each name is listed once.

Type checkers and editors take `from a import b as b` and `from a import *` for exports.
"""

from types import ModuleType
from typing import Any


def publish(namespace: dict[str, Any], *modules: ModuleType) -> None:
    """Lists all names with no underscore in front, but of the modules only these."""
    namespace["__all__"] = sorted(
        name
        for name, x in namespace.items()
        if not name.startswith("_") and (x in modules or not isinstance(x, ModuleType))
    )
