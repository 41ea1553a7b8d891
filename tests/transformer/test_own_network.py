"""A user's network with running statistics and dropout, on each backend."""

import numpy as np
import pytest

from optiframe import CheckpointError, DecisionTransformer
from support import transformer as dt
from support.transformer import NETWORKS, jax_network, torch_network

DATA = dt.data()


@pytest.mark.long
def test_it_is_seeded_and_resumes_with_its_statistics(framework, tmp_path):
    network, batch = NETWORKS[framework], DATA.sample(6, 4, seed=0)
    whole, twin = (dt.built(DATA, framework, network=network) for _ in range(2))
    dt.assert_same_weights(whole, twin)
    assert type(whole.network).__name__ == "Policy"
    dt.fit(whole, DATA, 6, folder=tmp_path, checkpoint_interval=3)
    resumed = DecisionTransformer.load(tmp_path / "checkpoint_3.safetensors", network=network)
    dt.fit(resumed, DATA, 3)
    dt.assert_same_weights(resumed, whole)
    np.testing.assert_array_equal(resumed.predict(batch), whole.predict(batch))
    dt.set_weights(twin, dt.weights(whole))  # Only the statistics differ now.
    assert np.abs(twin.predict(batch) - whole.predict(batch)).max() > 1e-3
    whole.optimizer.lr = 0  # The dropout follows the step, and nothing else.
    first, second = whole.update(batch), whole.update(batch)
    whole.step -= 2
    assert whole.update(batch) == first != second


@pytest.mark.parametrize("other", ["keras", "jax"])
def test_it_loads_into_its_twin_on_another_backend(other, tmp_path):
    model = dt.model(network=lambda config: torch_network(config, normed=False))
    dt.fit(model, DATA, 3, folder=tmp_path)
    loaded = DecisionTransformer.load(tmp_path, other, network=lambda c: NETWORKS[other](c, False))
    batch = DATA.sample(6, 4, seed=0)
    np.testing.assert_allclose(loaded.predict(batch), model.predict(batch), atol=1e-5)


def test_a_wrong_network_is_refused(tmp_path):
    import msgspec

    def too_wide(config):
        return torch_network(msgspec.structs.replace(config, action_size=5))

    with pytest.raises(ValueError, match=r"gave shape \(1, 4, 5\) .* expected \(1, 4, 2\)"):
        dt.built(DATA, network=too_wide)
    for backend, network in [("torch", jax_network), ("keras", repr), ("jax", torch_network)]:
        with pytest.raises(TypeError, match="network: got"):
            dt.built(DATA, backend, network=network)
    dt.fit(dt.model(network=torch_network), DATA, 1, folder=tmp_path)
    with pytest.raises(CheckpointError, match="pass network= again"):
        DecisionTransformer.load(tmp_path)
    with pytest.raises(CheckpointError, match="untrained state"):
        DecisionTransformer.load(tmp_path, "jax", network=jax_network)
