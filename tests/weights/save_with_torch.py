"""Run by an interpreter that has torch. Writes real checkpoints, and beside each what torch itself reads from it."""

import argparse
import collections
import os
import pathlib
import sys

import numpy as np
import torch

folder = pathlib.Path(sys.argv[1])
torch.manual_seed(0)


def flattened(value, name):
    if isinstance(value, torch.Tensor):
        yield name or "tensor", value
    elif isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from flattened(item, f"{name}.{key}" if name else str(key))


def save(name, value, **options):
    """The .npz holds each tensor's bytes, under its name, type and shape."""
    torch.save(value, folder / name, **options)
    expected = {}
    for key, tensor in flattened(torch.load(folder / name, weights_only="pickle_protocol" not in options), ""):
        plain = tensor.detach().resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
        label = f"{key} {str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"
        expected[label] = plain.reshape(-1).view(torch.uint8).numpy()
    np.savez(folder / f"{name}.npz", **expected)


class Trap:
    def __reduce__(self):
        return os.mkdir, (str(folder / "code was run"),)


model = torch.nn.Sequential(
    torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.Flatten(), torch.nn.Linear(4, 2)
)
optimizer = torch.optim.AdamW(model.parameters())
model(torch.randn(2, 3, 3, 3)).sum().backward()
optimizer.step()
base, waves = torch.randn(6, 8), torch.randn(3, dtype=torch.complex64)
noted = torch.nn.Parameter(torch.randn(2))
noted.note = "an attribute"
subclassed = torch.randn(2)
subclassed.note = "an attribute"
ordinary = ("float64", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool", "complex128")
recent = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "uint16", "uint32")
everything = {
    "types": {name: (base * 4).to(getattr(torch, name)) for name in ordinary},
    "views": [base, base.t(), base[2:4], base[::2, 1::3], base[5, 7], base[:1].expand(4, 8), base[:0], waves.conj()],
    "channels_last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
    "parameters": (torch.nn.Parameter(torch.randn(3)), noted, subclassed),
    "naïve": {7: torch.ones(1)},
    "rest": [
        None,
        1.5,
        b"bytes",
        {1, 2},
        torch.Size([2]),
        torch.float16,
        torch.device("cpu"),
        collections.Counter("a"),
    ],
}
training = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": 3}

save("everything.pt", everything)
save("everything_legacy.pth", everything, _use_new_zipfile_serialization=False)
save("protocol_4.pt", everything, pickle_protocol=4)
save("recent_types.pt", {name: base.abs().to(getattr(torch, name)) for name in recent})
save("training.ckpt", training)
save("plain.bin", model.state_dict())
save("plain_legacy.bin", model.state_dict(), _use_new_zipfile_serialization=False)
save("bare.pt", base)
for dtype in (torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2):
    torch.save({"w": base.to(dtype), "wide": (base.double() / 3).to(dtype)}, folder / f"cast_{dtype}.pt")
torch.save({"w": base, "wide": base.double() / 3}, folder / "uncast.pt")
torch.save({"left": base, "right": base, "turned": base.t()}, folder / "tied.pt")
torch.save({"left": base[:3], "right": base[3:]}, folder / "halves.pt")
torch.save({"w": base, "accuracy": np.float64(0.9)}, folder / "numpy_scalar.pt")
for scale in (1, 2):
    special = {
        "coo": (torch.eye(3) * scale).to_sparse(),
        "csr": (torch.eye(3) * scale).to_sparse_csr(),
        "quantized": torch.quantize_per_tensor(base * scale, 0.25 * scale, 3, torch.qint8),
    }
    torch.save(special, folder / f"special_{scale}.pt")
for number, names in enumerate((list(model.state_dict())[:3], list(model.state_dict())[3:]), 1):
    torch.save({name: model.state_dict()[name] for name in names}, folder / f"pytorch_model-0000{number}-of-00002.bin")

torch.save(model, folder / "module.pt")
torch.save({"w": base, "arguments": argparse.Namespace()}, folder / "namespace.pt")
torch.save({"w": base, "trap": Trap()}, folder / "trap.pt")
torch.save({"w": base, "trap": Trap()}, folder / "trap_legacy.pt", _use_new_zipfile_serialization=False)
torch.jit.script(torch.nn.Linear(2, 2)).save(folder / "script.pt")
torch.save({"w": torch.empty(2, device="meta")}, folder / "meta.pt")
torch.save({"w": torch.ones(1).expand(1 << 20, 1 << 20)}, folder / "expanded.pt")
loop, fan = [], [[[]] * 1001] * 1001
loop.append(loop)
torch.save(loop, folder / "loop.pt")
torch.save(fan, folder / "fan.pt")
