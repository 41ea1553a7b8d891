"""The Decision Transformer's built-in network, in torch's layers."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from optiframe.transformer.batch import parts_of
from optiframe.transformer.config import Config, Image, images, n_features
from optiframe.transformer.learner import NORM_EPSILON, OBSERVATION_TOKENS


class Dropout(nn.Dropout):
    """Draws 16 bits for each element on the CPU, where torch's own draw dominates a small step."""

    def forward(self, x: Tensor) -> Tensor:
        dropped = round(self.p * 2**16)
        if not (self.training and x.is_cpu and 0 < dropped < 2**16):
            return super().forward(x)
        words = torch.empty((x.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
        draws = words.view(torch.int16)[: x.numel()].view(x.shape)
        kept = torch.ge(draws, dropped - 2**15, out=x.new_empty(x.shape))
        return x * kept.mul_(2**16 / (2**16 - dropped))


class Block(nn.Module):
    def __init__(self, config: Config, asked: slice) -> None:
        """`asked` are the tokens whose outputs are needed."""
        super().__init__()
        width = config.width
        self.heads, self.asked = config.heads, asked
        self.attention_norm = nn.LayerNorm(width, NORM_EPSILON)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.mlp_norm = nn.LayerNorm(width, NORM_EPSILON)
        self.expand, self.contract = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.activation = getattr(functional, config.activation)
        self.attention_dropout = Dropout(config.attention_dropout)
        self.dropout = Dropout(config.residual_dropout)

    def forward(self, x: Tensor, hidden: Tensor) -> Tensor:
        """`hidden` is added to the scores: 0 where a token may look, and -inf elsewhere."""

        def heads(y: Tensor) -> Tensor:
            return y.unflatten(-1, (self.heads, -1)).transpose(1, 2)

        normed = self.attention_norm(x)
        query = heads(self.query(normed[:, self.asked].contiguous()))
        key, value = heads(self.key(normed)), heads(self.value(normed))
        scores = hidden[:, :, self.asked].add(query @ key.mT, alpha=query.shape[-1] ** -0.5)
        attended = self.attention_dropout(scores.softmax(-1)) @ value
        x = x[:, self.asked] + self.dropout(self.out(attended.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.contract(self.activation(self.expand(self.mlp_norm(x)))))


class Convolutions(nn.ModuleList):
    def __init__(self, config: Config, image: Image) -> None:
        inputs = [image.channels, *(filters for filters, *_ in config.encoder_convolutions)]
        super().__init__(
            nn.Conv2d(size, *layer)
            for size, layer in zip(inputs, config.encoder_convolutions, strict=False)
        )
        self.image, self.activation = image, getattr(functional, config.activation)

    def forward(self, x: Tensor) -> Tensor:
        x = x.flatten(0, 1) if self.image.channels_first else x.flatten(0, 1).movedim(-1, 1)
        for layer in self:
            x = self.activation(layer(x))
        return x.movedim(1, -1)


class Network(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config, width = config, config.width
        self.images = nn.ModuleList(Convolutions(config, x) for x in images(config).values())
        sizes = [n_features(config), *config.encoder_units]
        self.encoder = nn.ModuleList(itertools.starmap(nn.Linear, itertools.pairwise(sizes)))
        self.activation = getattr(functional, config.activation)
        self.observation = nn.Linear(sizes[-1], width)
        self.action = (nn.Embedding if config.discrete else nn.Linear)(config.action_size, width)
        self.return_to_go = nn.Linear(1, width)
        self.timestep = nn.Embedding(config.max_timestep + 1, width)
        if config.position_encoding == "global":
            self.slot = nn.Embedding(config.context_size, width)
        self.embedding_norm = nn.LayerNorm(width, NORM_EPSILON)
        self.dropout = Dropout(config.embedding_dropout)
        asked = [slice(None)] * (config.layers - 1) + [OBSERVATION_TOKENS]
        self.blocks = nn.ModuleList(Block(config, tokens) for tokens in asked)
        self.final_norm = nn.LayerNorm(width, NORM_EPSILON)
        self.head = nn.Linear(width, config.action_size)

    def forward(self, inputs: Mapping[str, Any]) -> Tensor:
        config, masks, timesteps = self.config, inputs["masks"], inputs["timesteps"]
        parts = list(parts_of(inputs["observations"]))
        for position, at in enumerate(images(config)):
            parts[at] = self.images[position](parts[at])
        encoded = torch.cat([part.reshape(*masks.shape, -1) for part in parts], -1)
        for layer in self.encoder:
            encoded = self.activation(layer(encoded))
        returns = self.return_to_go(inputs["returns_to_go"][..., None])
        x = torch.stack([returns, self.observation(encoded), self.action(inputs["actions"])], 2)
        x = x.tanh() if config.embedding_activation else x
        if config.position_encoding == "global":
            position = self.timestep(timesteps.amax(1, keepdim=True)) + self.slot.weight
        else:
            position = self.timestep(timesteps)
        x = (x + position[:, :, None]).flatten(1, 2)[:, :-1]  # Nothing follows the last action.
        x = self.dropout(self.embedding_norm(x))
        token = torch.arange(x.shape[1], device=x.device)
        # Padding sees itself, since a softmax over nothing is NaN.
        visible = (token[:, None] > token) & masks[:, None, None, token // 3]
        hidden = torch.where(visible | (token[:, None] == token), 0.0, -math.inf).to(x.dtype)
        for block in self.blocks:
            x = block(x, hidden)
        outputs = self.head(self.final_norm(x))
        return outputs if config.discrete else outputs.tanh()
