import pytest

from support.networks import KINDS


@pytest.fixture(autouse=True)
def float32_layers():
    """Keras's first layer would fix the default dtype of all later ones, in other tests too."""
    import keras

    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy("float32")
    yield
    keras.config.set_dtype_policy(before)


@pytest.fixture(params=KINDS)
def kind(request, float64):
    """torch, keras, linen and nnx."""
    return request.param
