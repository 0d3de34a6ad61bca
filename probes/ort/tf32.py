"""Whether a side computed float32 in TF32, whose 10-bit mantissa is float16's."""

import os
import re

from bitwatch.probes.ort.placement import Placement
from bitwatch.probes.ort.side import CUDA, TENSORRT, Side
from bitwatch.probes.runtimes.machine import nvidia_gpus

FIRST_CAPABILITY = 8.0  # Ampere
_MATRIX_OPS = re.compile("MatMul|Gemm|Conv|Attention|Einsum|LSTM|GRU|RNN")


def uses_tf32(side: Side, placement: Placement) -> bool:
    """In doubt the answer is no, which keeps the tighter tolerance."""
    if placement.provider not in (CUDA, TENSORRT) or os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":
        return False
    if str(side.provider_options.get("use_tf32", 1)).lower() in ("0", "false"):  # CUDA has it on by default
        return False
    counts = placement.op_counts()
    if not any(_MATRIX_OPS.search(op) for provider in (CUDA, TENSORRT) for op in counts.get(provider, {})):
        return False
    # CUDA and nvidia-smi number devices differently, so every one of them must qualify.
    gpus = nvidia_gpus()
    return bool(gpus) and all((gpu.capability or 0) >= FIRST_CAPABILITY for gpu in gpus)
