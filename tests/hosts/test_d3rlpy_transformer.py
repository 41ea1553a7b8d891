"""The Decision Transformer's windows, network and rollout against d3rlpy's own."""

import d3rlpy
import numpy as np
import pytest
import torch

import optiframe
from support import transformer as dt

EPISODES = dt.episodes(discrete=False)
EPISODES = [episode | {"actions": episode["actions"] / 2} for episode in EPISODES]
THEIRS = [
    d3rlpy.dataset.Episode(e["observations"], e["actions"], e["rewards"][:, None], terminated=True)
    for e in EPISODES
]
OURS = optiframe.Episodes(EPISODES)
NAMES = {
    "_encoder._layers.0": "observation",
    "_rtg_embed": "return_to_go",
    "_action_embed": "action",
    "_position_encoding._embed": "timestep",
    "_embed_ln": "embedding_norm",
    "_gpt2._transformer": "blocks",
    "_gpt2._layer_norm": "final_norm",
    "_attention._q": "query",
    "_attention._k": "key",
    "_attention._v": "value",
    "_attention._proj": "out",
    "_layer_norm1": "attention_norm",
    "_layer_norm2": "mlp_norm",
    "_mlp._l1": "expand",
    "_mlp._l2": "contract",
    "_output": "head",
}


def test_every_window_is_d3rlpys():
    slicer = d3rlpy.dataset.BasicTrajectorySlicer()
    windows = [slicer(episode, end, 4) for episode in THEIRS for end in range(episode.size())]
    batch = OURS.windows(range(len(windows)), 4)
    for name, ours in batch._asdict().items():
        theirs = np.reshape([getattr(window, name) for window in windows], ours.shape)
        np.testing.assert_allclose(ours, theirs, atol=1e-5, err_msg=name)


def test_with_equal_weights_a_rollout_is_d3rlpys():
    raw = {"observation_scaler": None, "action_scaler": None, "reward_scale": 1}
    model = dt.built(OURS, layers=2, **raw)
    weights = dt.scramble(model)
    peer = d3rlpy.algos.DecisionTransformerConfig(
        context_size=4,
        max_timestep=12,
        num_layers=2,
        num_heads=2,
        encoder_factory=d3rlpy.models.VectorEncoderFactory([8], exclude_last_activation=True),
    ).create("cpu:0")
    peer.build_with_dataset(d3rlpy.dataset.create_infinite_replay_buffer(THEIRS))
    network = peer.impl.modules.transformer.eval()
    for layer in network.modules():
        if isinstance(layer, torch.nn.LayerNorm):
            layer.eps = 1e-5
    for name, param in network.named_parameters():
        for theirs, ours in NAMES.items():
            name = name.replace(theirs, ours)
        param.data = torch.tensor(weights.pop(name), dtype=torch.float32)
    assert not weights
    ours, theirs = model.as_stateful_wrapper(3), peer.as_stateful_wrapper(3)
    for observation, reward in zip(EPISODES[4]["observations"], np.arange(12) / 9, strict=True):
        expected = theirs.predict(observation.astype("f4"), reward)
        np.testing.assert_allclose(ours.predict(observation, reward), expected, atol=1e-5)


def test_a_replay_buffer_and_its_dump_are_read(tmp_path):
    buffer = d3rlpy.dataset.create_infinite_replay_buffer(THEIRS)
    with (tmp_path / "data.h5").open("w+b") as file:
        buffer.dump(file)
    for source in (buffer, tmp_path / "data.h5"):
        assert optiframe.Episodes.from_d3rlpy(source).fingerprint == OURS.fingerprint
    with pytest.raises(TypeError, match=r"use Episodes\(episodes\)"):
        optiframe.Episodes.from_d3rlpy(THEIRS)


@pytest.mark.filterwarnings("error::optiframe.OptiframeWarning")
@pytest.mark.parametrize(("space", "size"), [("DISCRETE", 5), ("CONTINUOUS", 1)])
def test_the_dataset_tells_what_whole_actions_mean(space, size):
    parts = [np.ones((4, 2), "f4"), np.ones((4, 3), "f4")]
    dataset = d3rlpy.dataset.MDPDataset(
        parts,
        np.array([[0.0], [1], [2], [1]], "f4"),
        np.ones(4),
        terminals=np.array([0, 1, 0, 0]),
        timeouts=np.array([0, 0, 0, 1]),
        action_space=d3rlpy.ActionSpace[space],
        action_size=size,
    )
    data = optiframe.Episodes.from_d3rlpy(dataset)
    assert (data.discrete, data.action_size) == (space == "DISCRETE", size)
    assert (data.lengths.tolist(), len(data.observations)) == ([2, 2], 2)
