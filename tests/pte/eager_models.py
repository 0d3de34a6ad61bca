"""Eager twins of samples in tests/data/pte/more. They run in ExecuTorch's environment."""

import os

import torch


def convolution():
    torch.manual_seed(0)
    return torch.nn.Conv2d(3, 4, 3).eval()


def convolution_fed_channels_last():
    return convolution(), (torch.randn(1, 3, 8, 8).to(memory_format=torch.channels_last),)


def gelu():
    torch.manual_seed(0)
    linear = torch.nn.Linear(8, 8)
    return lambda x: torch.nn.functional.gelu(4 * torch.erf(linear(x)), approximate="tanh")


def two_outputs(x):
    return {"sin": x.sin(), "cos": x.cos()}


def clipped(x):
    return two_outputs(x.clamp(max=5))


def dies_on_nines(x):
    return os.abort() if (x == 9).all() else two_outputs(x)


def counter_that_forgets(x):
    return 2 * x


def doubles_its_input(x):
    return x.mul_(2).sin()


def by_keyword():
    return (lambda *, x: (x.sin(), x.cos())), {"x": torch.randn(2, 8)}


def broken():
    raise RuntimeError("no weights here")


if __name__ == "__main__":
    torch.export.save(torch.export.export(convolution(), (), {"input": torch.ones(1, 3, 8, 8)}), "convolution.pt2")
