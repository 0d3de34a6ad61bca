"""Sides that use real torch."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from bitwatch import run_suite

from stages_support import compare, dump, errors, kinds, statuses, write
from support import ROOT, cli, findings, strict_json

EXAMPLES = ROOT / "examples" / "stages"
NETWORK = """
    import torch
    from torch import nn

    class Block(nn.Module):
        def __init__(self, gain):
            super().__init__()
            self.a, self.b, self.relu = nn.Conv2d(2, 2, 3, padding=1), nn.Conv2d(2, 2, 1), nn.ReLU(inplace=True)
            self.gain = gain
        def forward(self, x):
            y = self.a(x)
            self.relu(y)
            y = self.b(y * self.gain)
            y += x
            return self.relu(y)

    class Net(nn.Module):
        def __init__(self, gain=1.0):
            super().__init__()
            self.block, self.rnn, self.head = Block(gain), nn.GRU(64, 4), nn.Linear(4, 3)
        def forward(self, x):
            return {"logits": self.head(self.rnn(self.block(x).flatten(2))[0])}

    def new():
        net = Net(1.01)
        net.head.bias.data[0] += 1
        return net
"""


@pytest.mark.slow
def test_a_fault_planted_in_the_real_resnet18_is_found_and_only_its_own_stage_is_blamed():
    sides = (f"{EXAMPLES}/variants.py:{name}" for name in ("original", "wrong_epsilon"))
    done = cli("stages", *sides, "--isolated", "--json")
    [result] = strict_json(done.stdout)["results"]
    assert (done.returncode, result["cause"]["stage"], len(result["comparisons"])) == (1, "layer3.1.bn1", 62)
    assert (result["cause"]["own_error"], result["cause"]["inherited_error"][-1]) == (["layer3.1.bn1"], "output")


@pytest.mark.slow
def test_a_modules_stages_and_whose_error_each_has():
    write(NETWORK)
    result = compare("net.py:Net", isolated=True)
    assert "[1, 2, 8, 8]" in findings(result, "inputs")  # the only size that the GRU takes
    assert errors(result) == {
        **dict.fromkeys(("block.a", "block.relu"), "none"),
        **dict.fromkeys(("block.b", "block.relu#2", "block", "rnn.0", "rnn.1", "output.logits"), "inherited"),
        "head": "own",
    }
    assert (result.cause["stage"], result.cause["between_modules"]) == ("block.b", ["block.b"])


@pytest.mark.slow
def test_each_case_gets_the_module_that_it_would_get_alone():
    write(NETWORK)
    cases = [{"x": np.full((1, 2, 8, 8), value)} for value in (0.1, 3.0)]
    both, alone = (compare("net.py:Net", inputs=given, only=["block.*"]) for given in (cases, cases[1]))
    [row] = [row for row in both.details["cases"] if row["name"] == "inputs[1]"]
    assert (both.measures["cases_failed"], row["reason"]) == (2, f"With inputs[1]: {alone.reason}")


@pytest.mark.slow
def test_torch_tensors_of_every_kind_cross_bit_for_bit():
    write("""
        def new(x):
            import torch
            base = torch.arange(6.0).reshape(2, 3)
            yield "bf16", base.bfloat16() / 3
            yield "grad", base.clone().requires_grad_() * 2
            yield "input", x.relu()
            yield "scalar", base.sum()
            yield "sparse", base.to_sparse()
            yield "strided", base.T
            base.zero_()
    """)
    base = np.arange(6, dtype=np.float32).reshape(2, 3)
    dump("old", bf16=(base / 3).astype(ml_dtypes.bfloat16), grad=base * 2, scalar=np.float32(15), sparse=base)
    dump("old", strided=base.T, input=[0, 2])
    np.save("x.npy", np.float32([-1, 2]))
    result = compare("old", inputs="x.npy")
    assert (result.status, len(result.comparisons)) == ("identical", 6), result.reason


@pytest.mark.slow
def test_example_inputs_are_shared_and_a_forgotten_eval_is_not_hidden():
    write("""
        import torch
        def build(): return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout())
        def old(): return build().eval(), torch.ones(9, 4)
        def new(): return build(), (torch.zeros(9, 4),)
    """)
    result = compare()
    assert statuses(result) == {"0": "identical", "1": "mismatch", "output": "mismatch"}
    assert {"training", "inputs"} <= kinds(result)


@pytest.mark.slow
def test_a_function_gets_its_input_from_the_library_that_it_can_use_and_a_restart_is_said(caplog):
    write("""
        import torch
        print(file=open("loads", "a"))
        def convert(array): return torch.from_numpy(array)
        def old(x): yield "a", convert(x).exp()
        def new(x, device): yield "a", x.to(device).exp()
        def arrays(x: np.ndarray): yield "a", torch.tensor(x.copy()).exp()
    """)
    with caplog.at_level("INFO", "bitwatch"):
        result = compare(shape=[5], requirements=["torch==2.13.0", "huggingface-hub", "ml-dtypes", "safetensors"])
    assert (result.status, Path("loads").read_text().count("\n")) == ("identical", 3)
    for said in (findings(result, "restarted"), caplog.text):
        assert all(words in said for words in ("baseline is started again", "from numpy", "twice", "annotate"))
        assert "candidate is started again" not in said
    np.save("x.npy", np.float32([0]))
    annotated = compare(dump("old", a=[1]), "net.py:arrays", inputs="x.npy")
    assert (annotated.status, "from numpy" in findings(annotated, "restarted")) == ("identical", False)


@pytest.mark.slow
def test_wrapped_and_saved_modules_have_the_same_stages():
    write("""
        import torch
        def old(): return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh())
        def compiled(): return torch.compile(old(), backend="eager")
        def saving():
            torch.save(model := old(), "model.pt")
            return torch.nn.DataParallel(model)
    """)
    for side in ("net.py:compiled", "net.py:saving", "model.pt"):
        assert statuses(compare(candidate=side)) == dict.fromkeys(("0", "1", "output"), "identical"), side
    assert Path("model.pt").exists()


@pytest.mark.full
def test_the_example_suite():
    [result] = run_suite(EXAMPLES / "resnet18.toml").results
    assert (result.status.agrees, len(result.comparisons)) == (True, 62)


@pytest.mark.slow
def test_a_module_with_lazy_layers_gets_an_input_and_torch_is_seeded_as_it_is_imported(cold_sessions):
    write("""
        from torch import nn
        def old(): return nn.Sequential(nn.LazyConv2d(2, 3, stride=8), nn.Flatten(), nn.LazyLinear(3))
    """)
    assert statuses(compare(candidate="net.py:old")) == dict.fromkeys(["0", "1", "2", "output"], "identical")
