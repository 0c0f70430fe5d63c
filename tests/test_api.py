"""Every public name is described, and is in the API reference."""

import inspect

import pytest

import tilegrad.compat

from .devices import ROOT, run_python


def public_names(module):
    return {name: getattr(module, name) for name in module.__all__}


def with_those_below(name, module):
    yield name, module
    for below, x in public_names(module).items():
        if inspect.ismodule(x):
            yield from with_those_below(f"{name}.{below}", x)


MODULES = dict(with_those_below("tilegrad", tilegrad)) | {"tilegrad.compat": tilegrad.compat}


@pytest.mark.parametrize("name", MODULES)
def test_every_public_name_is_described(name):
    assert f"`{name}`" in (ROOT / "docs/api.md").read_text()
    names = public_names(MODULES[name])
    assert [key for key, x in names.items() if callable(x) and not x.__doc__] == []


@pytest.mark.parametrize("name", MODULES)
def test_no_other_librarys_name_is_public(name):
    """Most lists of names are made from a module's imports, so a stray one would join them."""
    for key, x in public_names(MODULES[name]).items():
        assert not callable(x) or x.__module__.startswith("tilegrad"), key


@pytest.mark.full
def test_the_reference_has_every_public_name(tmp_path):
    done = run_python(ROOT / "docs/reference.py", tmp_path)
    assert done.returncode == 0, done.stderr
    for name, module in MODULES.items():
        page = (tmp_path / f"{name.replace('.', '/')}.html").read_text()
        for key, x in public_names(module).items():
            assert inspect.ismodule(x) or f'id="{key}"' in page, f"{name}.{key}"
    assert 'id="trace.explain"' in (tmp_path / "tilegrad/jit.html").read_text()
