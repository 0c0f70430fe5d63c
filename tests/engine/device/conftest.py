from contextlib import nullcontext

import pytest

from tilegrad.testing import checked, triton_cpu


@pytest.fixture(params=["plain", "checked"])
def either_lowering(request):
    with triton_cpu(), checked() if request.param == "checked" else nullcontext():
        yield request.param
