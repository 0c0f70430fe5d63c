"""Writes docs/api.md from the docstrings: `python -m tests.api`."""

import importlib
import inspect
import re
import textwrap
from pathlib import Path

PAGE = Path(__file__).parent.parent / "docs" / "api.md"

_HEAD = """# API reference

Generated from the docstrings by `python -m tests.api`. [ops.md](ops.md) has an overview of the ops.
"""

# Importing tilegrad does not import these.
_APART = ("tilegrad.testing", "tilegrad.compat")

# Methods that only other parts of tilegrad call.
_INTERNAL = {"profile.note"}


def modules(name="tilegrad"):
    """The public modules by name, each before those below it."""
    module = importlib.import_module(name)
    yield name, module
    for below in module.__all__:
        if inspect.ismodule(getattr(module, below)):
            yield from modules(f"{name}.{below}")
    for apart in _APART if name == "tilegrad" else ():
        if apart.rpartition(".")[2] not in module.__all__:
            yield from modules(apart)


def _signature(x):
    """Without annotations, and with no default that differs from run to run."""
    parameters = inspect.signature(x).parameters.values()
    plain = [p.replace(annotation=p.empty) for p in parameters if p.name not in ("self", "cls")]
    return re.sub(r"=<[^>]*>", "=...", str(inspect.Signature(plain)))


def docstring(x):
    return inspect.cleandoc(x.__doc__ or "")


def _is_ours(kind):
    return kind.__module__.startswith("tilegrad")


def _members(kind, public):
    """A class's own methods and properties, with those from bases that have no entry."""
    found = {}
    for base in kind.__mro__:
        if _is_ours(base) and (base is kind or id(base) not in public):
            found = {name: x for name, x in vars(base).items() if name[0] != "_"} | found
    for name, x in sorted(found.items()):
        if f"{kind.__name__}.{name}" in _INTERNAL:
            continue
        x = getattr(x, "__func__", x)
        overrides = any(name in vars(base) for base in kind.__mro__[1:] if id(base) in public)
        if (inspect.isfunction(x) or isinstance(x, property)) and (x.__doc__ or not overrides):
            head = f"- `{name}{'' if isinstance(x, property) else _signature(x)}`"
            text = textwrap.indent(docstring(x), "  ").lstrip()
            yield f"{head}: {text}" if text else head


def _entry(name, x, public):
    if not callable(x):
        return f"### `{name}`\n\nA `{type(x).__name__}`."
    takes_arguments = not inspect.isclass(x) or inspect.isfunction(x.__init__)
    signature = _signature(x.__init__ if inspect.isclass(x) else x) if takes_arguments else ""
    members = "\n".join(_members(x, public)) if inspect.isclass(x) else ""
    return "\n\n".join(filter(None, [f"### `{name}{signature}`", docstring(x), members]))


def public_names(module):
    names = sorted(module.__all__, key=lambda name: (name.lower(), name))
    return {name: x for name in names if not inspect.ismodule(x := getattr(module, name))}


def page():
    found = dict(modules())
    public = {id(x) for module in found.values() for x in public_names(module).values()}
    links = [f"- [`{name}`](#{name.replace('.', '')})" for name in found]
    parts, homes = [_HEAD.strip(), "\n".join(links)], {}
    for title, module in found.items():
        parts += [f"## {title}", docstring(module)]
        names, aliases = public_names(module), {}
        for name, x in sorted(names.items()):
            home = homes.setdefault(id(x), (title, name))
            if home != (title, name):
                place = f"`{home[0]}`" if home[1] == name else f"`{'.'.join(home)}`"
                aliases.setdefault(place, []).append(f"`{name}`")
                del names[name]
        parts += [f"From {place}: {', '.join(listed)}." for place, listed in aliases.items()]
        parts += [_entry(name, x, public) for name, x in names.items()]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
