"""The names by which ONNX Runtime's optimiser passes are disabled, in the order in which they run.

A name that a release does not know is ignored without a word, so these cover every release from 1.15.
"""

import re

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


def logged_passes(log: str) -> list[tuple[str, bool]]:
    """Each run of a transformer, and whether it changed the graph. One that throws is not logged."""
    return [(name, changed == "1") for name, changed in _LOG_LINE.findall(log)]


def with_rules(transformers: list[str]) -> list[str]:
    """Each rule-based transformer replaced by its rules."""
    return [name for transformer in transformers for name in RULES.get(transformer, [transformer])]
