"""A user's own network for the Decision Transformer. Pickle needs its class to be importable."""

from torch import nn


class Policy(nn.Module):
    def __init__(self, config, normed):
        super().__init__()
        self.hidden, self.dropout = nn.LazyLinear(config.width), nn.Dropout(0.3)
        self.norm = nn.BatchNorm1d(config.width) if normed else nn.Identity()
        self.head = nn.Linear(config.width, config.action_size)

    def forward(self, inputs):
        x = self.norm(self.hidden(inputs["observations"]).mT).mT
        return self.head(self.dropout(x.relu()))
