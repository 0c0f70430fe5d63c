import pytest

from .pool import Pool


@pytest.fixture(scope="package")
def ranks():
    """Three ranks on the CPU."""
    pool = Pool(3)
    yield pool
    pool.close()
