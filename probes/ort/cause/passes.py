"""The least set of optimiser passes whose disabling cures a fault."""

import functools
import itertools
import math
import re
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from bitwatch.probes.cases.stored import Stored
from bitwatch.probes.ort.cause.reduction import by_removal, keeping
from bitwatch.probes.ort.cause.runner import Outcome, Runner
from bitwatch.probes.ort.session import Variant
from bitwatch.probes.ort.side import Side

# A name that a release does not know is ignored without a word, so these tables cover every release from 1.15, in the
# order in which the passes run.
# No log names a rewrite rule: each hides inside a rule-based transformer. These are all the RewriteRule classes in the
# published builds. Four go by another name than their class's: Pad_Fusion, the MatMul one, and the two Quant ones.
RULES = {
    "Level1_RuleBasedTransformer": """
        EliminateIdentity EliminateSlice UnsqueezeElimination EliminateDropout ExpandElimination CastElimination
        CastChainElimination PreShapeNodeElimination NoopElimination DivMulFusion FuseReluClip GemmSumFusion
        GemmTransposeFusion NotWhereFusion ConvAddFusion ConvMulFusion ConvBNFusion Pad_Fusion
        MatMul_BatchNormalization_Fusion ClipQuantRewrite ReluQuantRewrite LabelEncoderFusion
    """.split(),
    "Level2_RuleBasedTransformer": "ClipQuantRewrite ReluQuantRewrite GemmTransposeFusion".split(),
}

# From 1.17 the log names each transformer that runs, which finds those of later releases and other providers too.
TRANSFORMERS = """
    Level1_RuleBasedTransformer DoubleQDQPairsRemover ConstantSharing CommonSubexpressionElimination ConstantFolding
    MatMulAddFusion ReshapeFusion FreeDimensionOverrideTransformer SliceConcatToSpaceToDepthFusion GeluFusionL1
    LayerNormFusionL1 QDQPropagationTransformer WeightBiasQuantization EnsureUniqueDQForNodeUnit WhereDummyDq
    RocmBlasAltImpl TransposeOptimizer
    Level2_RuleBasedTransformer TransposeOptimizer_CPUExecutionProvider QDQS8ToU8Transformer
    QDQSelectorActionTransformer GemmActivationFusion MatMulIntegerToFloatFusion DynamicQuantizeMatMulFusion
    ConvActivationFusion GeluFusion GeluFusionL2 LayerNormFusion LayerNormFusionL2 SimplifiedLayerNormFusion
    AttentionFusion EmbedLayerNormFusion GatherToSplitFusion GatherSliceToSplitFusion GatherToSliceFusion
    MatmulTransposeFusion BiasGeluFusion GroupQueryAttentionFusion SkipLayerNormFusion BiasSkipLayerNormFusion
    FastGeluFusion QuickGeluFusion GeluApproximation BiasSoftmaxFusion BiasDropoutFusion MatMulScaleFusion
    MatMulActivationFusion Avx2WeightS8ToU8Transformer MatMulNBitsFusion QDQFinalCleanupTransformer
    NchwcTransformer NhwcTransformer ConvAddActivationFusion
""".split()

_LOG_LINE = re.compile(r"GraphTransformer (\S+) modified: ([01])")
MOST_SMALLER_SETS = 400


def logged_passes(log: str) -> list[tuple[str, bool]]:
    """Each run of a transformer, and whether it changed the graph. One that throws is not logged."""
    return [(name, changed == "1") for name, changed in _LOG_LINE.findall(log)]


def with_rules(transformers: list[str]) -> list[str]:
    """Each rule-based transformer replaced by its rules."""
    return [name for transformer in transformers for name in RULES.get(transformer, [transformer])]


@dataclass(frozen=True)
class Workload:
    """A model that fails on one side, and how to tell that it no longer does."""

    runner: Runner
    model: Path
    feeds: Sequence[Mapping[str, Stored]]
    is_cured: Callable[[list[Outcome]], bool]
    repeats: int
    scratch: Path

    def cured_by(self, disabled: Iterable[str] = (), opt: str | None = None) -> bool:
        variant = Variant(self.model, opt, (*disabled, *_already_disabled(self.runner.setup.side)))
        return all(self._is_cured_once(variant) for _ in range(self.repeats))

    def passes_that_run(self) -> list[tuple[str, bool]]:
        self._is_cured_once(Variant(self.model, log_passes=True))
        return logged_passes(self.runner.last_log)

    def _is_cured_once(self, variant: Variant) -> bool:
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            return self.is_cured(self.runner.run(variant, self.feeds, Path(folder)))


def least_cure(workload: Workload) -> list[str]:
    """Empty if no set cures it. Of several least sets, the one whose passes ran last; listed in running order."""
    if workload.runner.setup.side.opt == "off":
        return []
    log = workload.passes_that_run()
    changed = _by_last_place(with_rules([name for name, modified in log if modified]))
    in_order = list(dict.fromkeys(with_rules([*TRANSFORMERS, *(name for name, _ in log)])))
    # One that left the graph alone can still throw, or wake when another is disabled: either way it acts last.
    ranked = [*changed, *(name for name in in_order if name not in changed)]

    @functools.cache
    def cures_set(names: frozenset[str]) -> bool:
        return workload.cured_by(names)

    def cures(names: Sequence[str]) -> bool:
        return cures_set(frozenset(names))

    # A rule-based transformer is named only for a rule that is missing from our list.
    everything = next((names for names in (ranked, [*RULES, *ranked]) if cures(names)), None)
    found = by_removal(everything, keeping(cures)) if everything else []
    # Disabling more is not always better, so a smaller set may lie elsewhere, or be the only cure.
    suspects = list(dict.fromkeys([*(changed if log else ranked), *found]))[::-1]
    for size in range(1, len(found) if found else 2):
        if math.comb(len(suspects), size) > MOST_SMALLER_SETS:
            break
        if smaller := next(filter(cures, itertools.combinations(suspects, size)), None):
            found = list(smaller)
            break
    return sorted(found, key=[*RULES, *in_order].index)


def _by_last_place(names: list[str]) -> list[str]:
    return list(dict.fromkeys(reversed(names)))[::-1]


def workaround(model: str, side: Side, passes: Sequence[str]) -> str:
    """`options` stands for the user's own SessionOptions, where the side has any."""
    options = ", options" if side.opt != "all" or side.session else ""
    providers = [(name, settings) if settings else name for name, settings in side.providers]
    disabled = [*passes, *_already_disabled(side)]
    return f"session = onnxruntime.InferenceSession({model!r}{options}, {providers=}, disabled_optimizers={disabled!r})"


def _already_disabled(side: Side) -> list[str]:
    """The argument replaces this session setting, so it must repeat the names there."""
    return re.findall(r"\w+", str(side.session.get("optimization.disable_specified_optimizers", "")))
