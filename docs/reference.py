"""Builds the API reference from the docstrings: `python docs/reference.py FOLDER`."""

import sys
from pathlib import Path

import pdoc

from tilegrad import jit, profile, testing

# pdoc sees neither names that are imported on first use, nor methods from a base that has no page.
vars(testing).update({name: getattr(testing, name) for name in testing.__all__})
for name in ("explain", "get_profile"):
    setattr(jit.trace, name, getattr(jit.trace, name))
profile.note.__doc__ = "@private"

pdoc.pdoc("tilegrad", "tilegrad.compat", output_directory=Path(sys.argv[1]))
