"""Which provider ran what, and whether that is enough to call the provider checked."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from bitwatch.probes.errors import listing
from bitwatch.probes.ort.graph import Graph
from bitwatch.probes.ort.profile import NodeRun

_COPIES = ("MemcpyFromHost", "MemcpyToHost")
_ACTIVATIONS = "Relu Clip LeakyRelu Sigmoid HardSigmoid Tanh Elu Selu Softplus"
_NORM = "ReduceMean Sub Pow Add Sqrt Div Mul Cast LayerNormalization SimplifiedLayerNormalization"
_GELU = "Gelu Erf Tanh Pow Div Mul Add"

# For an op type that the optimiser creates, the op types that it may have absorbed.
_ABSORBS = {
    op: frozenset(sources.split())
    for op, sources in {
        "Cast": "",
        "Transpose": "",
        "ReorderInput": "",
        "ReorderOutput": "",
        "Reshape": "Shape Gather Unsqueeze Concat",
        "Conv": f"BatchNormalization Add Mul Pad {_ACTIVATIONS}",
        "FusedConv": f"Conv BatchNormalization Add Mul Pad {_ACTIVATIONS}",
        "Gemm": "MatMul Add Sum Transpose BatchNormalization",
        "FusedGemm": f"Gemm MatMul Add Sum Transpose {_ACTIVATIONS}",
        "FusedMatMul": "MatMul Transpose Mul Div",
        "MatMulNBits": "MatMul Gemm DequantizeLinear Add",
        "LayerNormalization": _NORM,
        "SimplifiedLayerNormalization": _NORM,
        "SkipLayerNormalization": _NORM,
        "Gelu": _GELU,
        "BiasGelu": _GELU,
        "FastGelu": _GELU,
        "QuickGelu": "Mul Sigmoid",
    }.items()
}


@dataclass(frozen=True)
class Placement:
    provider: str
    """The one that the side asked for."""
    nodes: Sequence[NodeRun]
    graph: Graph

    @property
    def ran_a_node(self) -> bool:
        """Copying tensors to a device and back computes nothing there."""
        return any(node.provider == self.provider and node.op not in _COPIES for node in self.nodes)

    @property
    def fell_back(self) -> list[NodeRun]:
        return [node for node in self.nodes if node.provider != self.provider and node.op not in _COPIES]

    def op_counts(self) -> dict[str, dict[str, int]]:
        """Nodes by provider and op type. What a provider compiled is inferred: the nodes that no other ran."""
        counts: dict[str, Counter[str]] = defaultdict(Counter)
        plain = [node for node in self.nodes if not node.is_compiled]
        for node in plain:
            counts[node.provider][node.op] += 1
        if len(plain) < len(self.nodes):
            counts[self.provider] += self.graph.op_counts - Counter(node.op for node in plain)
        return {provider: dict(sorted(ops.items())) for provider, ops in counts.items()}

    def fallback_in_words(self) -> str:
        by_provider: dict[str, Counter[str]] = defaultdict(Counter)
        for node in self.fell_back:
            by_provider[node.provider][node.op] += 1
        return "; ".join(
            listing((f"{op} ({n} of {max(n, self.graph.op_counts[op])})" for op, n in ops.most_common()), 40)
            + f" fell back from {self.provider} to {provider}"
            for provider, ops in by_provider.items()
        )

    def unmet(self, required: Sequence[str]) -> list[str]:
        """For each required op type that fell back, or may have inside a fused node, a phrase that says so."""
        on_provider = Counter(node.op for node in self.nodes if node.provider == self.provider)
        fused = [node for node in self.fell_back if self._made_by_optimiser(node)]
        phrases = []
        for op in required:
            if direct := next((node for node in self.fell_back if node.op == op), None):
                phrases.append(f"{op} fell back to {direct.provider}")
            elif on_provider[op] < self.graph.op_counts[op]:
                # A fused op that is not in the table could hold anything.
                holder = next((node for node in fused if op in _ABSORBS.get(node.op, {op})), None)
                if holder:
                    phrases.append(f"{op} may be inside the fused {holder.op} that fell back to {holder.provider}")
        return phrases

    def _made_by_optimiser(self, node: NodeRun) -> bool:
        # The profile calls a node with no name by its op type and index.
        unnamed = ("", node.op) in self.graph.named_nodes and re.fullmatch(rf"{re.escape(node.op)}_\d+", node.name)
        return not unnamed and (node.name, node.op) not in self.graph.named_nodes
