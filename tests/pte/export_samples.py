"""`export_samples.py FOLDER [WORD...]` writes tests/data/pte/more, or only the samples with a word in their name.

It needs executorch 1.5.1 and torch 2.13.0. The sample with an ETRecord is not kept, since that records paths.
"""

import sys
from pathlib import Path

import torch
from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import XNNPACKQuantizer, get_symmetric_quantization_config
from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.backend.test.op_partitioner_demo import AddMulPartitionerDemo
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from functorch.experimental import control_flow
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

BACKENDS = {"port": list, "xnn": lambda: [XnnpackPartitioner()], "vk": lambda: [VulkanPartitioner()]}


class Formula(nn.Module):
    """Eight seeded linear layers, and whatever `formula` does with them."""

    def __init__(self, formula):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(8))
        self.formula = formula

    def forward(self, *inputs):
        return self.formula(self.layers, *inputs)


class Counter(nn.Module):
    def __init__(self, start):
        super().__init__()
        self.register_buffer("total", torch.full((2, 8), start))

    def forward(self, x):
        self.total.add_(x)
        return self.total * 2


def chain(order, extra_after=None):
    def formula(layers, x):
        for place, index in enumerate(order):
            x = torch.tanh(layers[index](x))
            x = torch.sigmoid(x) if place == extra_after else x
        return x

    return Formula(formula)


def attention(q, k, keys_first=False):
    def formula(layers, x):
        if keys_first:
            key = layers[k](x)
            return layers[q](x) @ key.T
        query = layers[q](x)
        return query @ layers[k](x).T

    return Formula(formula)


def quantised(module, inputs, gain=1.0, **config):
    quantizer = XNNPACKQuantizer().set_global(get_symmetric_quantization_config(is_per_channel=True, **config))
    prepared = prepare_pt2e(torch.export.export(module, inputs).module(), quantizer)
    prepared(*(gain * each for each in inputs))
    return convert_pt2e(prepared)


def convolution():
    torch.manual_seed(0)
    return nn.Conv2d(3, 4, 3).eval()


def save(name, module, inputs, partitioners=None, config=None, record=False, **options):
    if sys.argv[2:] and not any(word in name for word in sys.argv[2:]):
        return
    if "quantise" in options:
        module = quantised(module, inputs, **options.pop("quantise"))
    exported = torch.export.export(module, inputs, dynamic_shapes=options.pop("dynamic_shapes", None))
    partitioners = partitioners or BACKENDS[name.partition("_")[0]]()
    lowered = to_edge_transform_and_lower(exported, partitioner=partitioners, generate_etrecord=record, **options)
    program = lowered.to_executorch(config)
    Path(sys.argv[1], f"{name}.pte").write_bytes(program.buffer)
    if record:
        program.get_etrecord().save(str(Path(sys.argv[1], f"{name}.etrecord")))


def main():
    torch.manual_seed(0)
    row, image = (torch.randn(2, 8),), (torch.randn(1, 3, 8, 8),)
    for backend in BACKENDS:
        save(f"{backend}_chain", chain(range(6)), row)
        save(f"{backend}_chain_sigmoid", chain(range(6), extra_after=2), row)
    save("xnn_chain_longer", chain([0, 1, 6, 2, 3, 4, 5]), row)
    save("xnn_chain_rotated", chain([0, 2, 3, 1, 4, 5]), row)
    save("port_qk", attention(0, 1), row)
    save("port_kq", attention(1, 0), row)
    save("port_qk_reordered", attention(0, 1, keys_first=True), row)
    save("port_skip_input", Formula(lambda f, x: f[1](f[0](x)) + x), row)
    save("port_skip_hidden", Formula(lambda f, x: f[1](h := f[0](x)) + h), row)
    save("port_two_outputs", Formula(lambda f, x: (x.sin(), x.cos())), row)
    save("port_two_outputs_swapped", Formula(lambda f, x: (x.sin(), x.cos())[::-1]), row)
    for name, left, right in (("cond", torch.sin, torch.cos), ("cond_swapped", torch.cos, torch.sin)):
        branches = (lambda y, f=left: f(y)), (lambda y, f=right: f(y))
        save(f"port_{name}", Formula(lambda f, x, b=branches: torch.cond(x.sum() > 0, *b, (x,))), row)
    for start in (0.0, 1.0):
        config = ExecutorchBackendConfig(passes=[InitializedMutableBufferPass(["total"])])
        save(f"port_state{start:.0f}", Counter(start), row, config=config)
    lists = Formula(lambda f, x, n: tuple(torch.cat([x.view(-1, 4) * n, x.view(-1, 4)]).topk(2)))
    methods = {"name": "tiny", "scale": 0.5, "sizes": [1, 2], "table": torch.arange(4)}
    shapes = (({0: torch.export.Dim("rows", max=6)}, None),)
    save("port_lists", lists, (*row, 3), dynamic_shapes=shapes, constant_methods=methods)
    for name, gain in (("int8", 1.0), ("int8_recalibrated", 2.0)):
        save(f"xnn_{name}", chain([0, 1]), row, quantise={"gain": gain})
    save("xnn_int8_dynamic", chain([0, 1]), row, quantise={"is_dynamic": True})
    for name, formula in (("add", lambda f, x, y: x * y + x), ("twice", lambda f, x, y: x * y + x + y)):
        save(f"other_{name}", Formula(formula), (*row, torch.randn(2, 8)), [AddMulPartitionerDemo()])
    for name, scale in (("quarter", 0.25), ("whole", 1.5)):
        save(f"xnn_times_{name}", Formula(lambda f, x, scale=scale: f[0](x) * scale), row)
    for name, slope in (("xnn_slope", 0.1), ("port_slope", 0.1), ("port_slope_steep", 0.9)):
        save(name, Formula(lambda f, x, slope=slope: nn.functional.leaky_relu(x, slope)), row)
    save("port_slope_minus", Formula(lambda f, x: nn.functional.leaky_relu(x, 0.1) - x), row)
    save("port_slope_minus_swapped", Formula(lambda f, x: x - nn.functional.leaky_relu(x, 0.1)), row)
    for name, body in (("map", lambda y: y.sin().cos()), ("map_abs", lambda y: y.sin().abs().cos())):
        save(f"port_{name}", Formula(lambda f, x, body=body: control_flow.map(body, x)), row)
    save("port_doubles_its_input", Formula(lambda f, x: x.mul_(2).sin()), (row[0].clone(),))
    save("port_bfloat16", chain([0]).bfloat16(), (row[0].bfloat16(),))
    for backend in ("port", "xnn"):
        save(f"{backend}_conv", convolution(), image)
        save(f"{backend}_conv_channels_last", convolution(), (image[0].to(memory_format=torch.channels_last),))
    gelu = Formula(lambda f, x: nn.functional.gelu(4 * torch.erf(f[0](x)), approximate="tanh"))
    save("xnn_gelu", gelu, row, record=True)


if __name__ == "__main__":
    main()
