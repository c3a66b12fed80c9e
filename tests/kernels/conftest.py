import pytest

import tilescope as ts


@pytest.fixture(autouse=True, params=ts.isas(), scope="module")
def every_isa(request):
    with ts.use_isa(request.param):
        yield
