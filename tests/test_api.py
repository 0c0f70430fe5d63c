"""The API reference is current and complete."""

import pytest

from . import api

MODULES = dict(api.modules())


def test_the_reference_is_current():
    assert api.PAGE.read_text("utf-8") == api.page(), "run: python -m tests.api"


@pytest.mark.parametrize("name", MODULES)
def test_every_public_name_is_described(name):
    section = api.PAGE.read_text("utf-8").split(f"\n## {name}\n")[1].split("\n## ")[0]
    names = api.public_names(MODULES[name])
    assert [key for key in names if f"`{key}`" not in section and f"`{key}(" not in section] == []
    assert [key for key, x in names.items() if callable(x) and not api.docstring(x)] == []
