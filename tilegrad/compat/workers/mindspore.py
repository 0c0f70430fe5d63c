"""What a child of a process that called `tilegrad.compat.install` finds under this name."""

from tilegrad.compat import _resume

_resume(__name__)
