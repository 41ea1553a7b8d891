import pytest


@pytest.fixture(params=["on the host", "as_on_a_device"])
def either_place(request):
    if request.param == "as_on_a_device":
        request.getfixturevalue(request.param)
