"""A stack of like blocks, whose loop and blocks a test can vary."""

import types

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

DEPTH = 6


class Block(nn.Module):
    def __init__(self, extra):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(5), nn.Linear(5, 8), nn.Linear(8, 5)
        self.extra, self.scale = extra, 0.5

    def forward(self, x, *more):
        hidden = F.dropout(self.down(F.gelu(self.up(self.norm(x)))), 0.1, self.training)
        return self.extra(self, x + (hidden * self.scale).tanh().sin() / 2, *more)


def in_turn(model, x):
    for block in model.blocks:
        x = block(x)
    return x


class Stack(nn.Module):
    def __init__(self, extra=lambda block, x: x, loop=in_turn, change=lambda model: None):
        super().__init__()
        self.first, self.blocks = nn.Linear(5, 5), nn.ModuleList(Block(extra) for _ in range(DEPTH))
        self.loop, self.state = loop, types.SimpleNamespace(gain=1, log=[])
        for block in self.blocks:
            block.state = self.state
        change(self)

    def forward(self, x):
        return self.loop(self, self.first(x))


def checkpointed(model, x):
    for block in model.blocks:
        x = checkpoint(block, x, use_reentrant=False)
    return x


def with_batch_norm(model):
    for block in model.blocks:
        block.norm = nn.BatchNorm1d(5)


def with_decaying_weights(model):
    for block in model.blocks:
        block.decaying = nn.Parameter(torch.ones(5), requires_grad=False)
