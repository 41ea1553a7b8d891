import pytest

from support.networks import KINDS


@pytest.fixture(params=KINDS)
def kind(request, float64):
    """torch, keras, linen and nnx."""
    return request.param
