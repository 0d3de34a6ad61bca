"""A stack of layers that magnifies last bits, in float32 and in each kind of coarse rounding."""

import numpy as np
import onnx

from support import GOOD, save_model

WIDTH, ROWS, DEPTH, BLOCK = 128, 512, 4, 32
UNFUSED = f"{GOOD},opt=off"
"""It normalises op by op, and so differs from a fused normalisation in last bits."""

NORM = """mean# = ReduceMean<axes=[-1]>(h#) off# = Sub(h#, mean#) square# = Pow(off#, two)
    spread# = ReduceMean<axes=[-1]>(square#) safe# = Add(spread#, epsilon#) root# = Sqrt(safe#)
    unit# = Div(off#, root#) gained# = Mul(unit#, gain) n# = Add(gained#, shift)"""
PRODUCTS = {
    "float32": "raw# = MatMul(n#, w#) wide# = Mul(raw#, scale#) product# = Sin(wide#)",
    "dynamic": """q#, step#, zero# = DynamicQuantizeLinear(n#) sum# = MatMulInteger(q#, w#, zero#)
        real# = Cast<to=1>(sum#) both# = Mul(step#, scale#) product# = Mul(real#, both#)""",
    "static": """q# = QuantizeLinear(n#, step#, zero#) d# = DequantizeLinear(q#, step#, zero#)
        weights# = DequantizeLinear(w#, scale#) raw# = MatMul(d#, weights#)
        r# = QuantizeLinear(raw#, step#, zero#) product# = DequantizeLinear(r#, step#, zero#)""",
    "blocks": f"""product# = com.microsoft.MatMulNBits
        <K={WIDTH}, N={WIDTH}, bits=4, block_size={BLOCK}, accuracy_level=4>(n#, w#, scale#)""",
    # The CPU provider keeps float32 between kernels unless, as Concat's, they really work in float16.
    "half": """narrow# = Cast<to=10>(n#) one# = Concat<axis=0>(narrow#) held# = Concat<axis=0>(one#)
        raw# = MatMul(held#, w#) less# = Mul(raw#, scale#) product# = Cast<to=1>(less#)""",
}


def weights_for(kind):
    random = np.random.default_rng(0)
    weights = {"two": np.float32(2), "last": np.float32(1)}
    weights |= {name: random.uniform(0.5, 1, WIDTH).astype("f4") for name in ("gain", "shift")}
    for at in range(DEPTH):
        own = {"epsilon": np.float32(1e-5), "scale": np.float32(1e-3)}
        own["w"] = random.integers(-63, 64, (WIDTH, WIDTH), np.int8)
        if kind == "static":
            own |= {"step": np.float32(0.04), "zero": np.int8(0)}
        elif kind == "blocks":
            own["w"] = random.integers(0, 256, (WIDTH, WIDTH // BLOCK, BLOCK // 2), np.uint8)
            own["scale"] = random.uniform(0.01, 0.02, WIDTH * WIDTH // BLOCK).astype("f4")
        elif kind == "float32":
            own |= {"w": own["w"].astype("f4"), "scale": np.float32(0.03)}
        elif kind == "half":
            own |= {"w": own["w"].astype("f2"), "scale": np.float16(1e-3)}
        weights |= {f"{name}{at}": value for name, value in own.items()}
    return weights


def body_of(kind):
    layer = f"{NORM} {PRODUCTS[kind]} h@ = Add(h#, product#)"
    layers = (layer.replace("#", str(at)).replace("@", str(at + 1)) for at in range(DEPTH))
    return f"h0 = Identity(x) {' '.join(layers)} y = Mul(h{DEPTH}, last)"


def stack(kind, path="model.onnx", change=str, inputs="", times=None, **saving):
    """`change` edits the nodes' text, and `times` gives factors for weights."""
    weights = {name: np.asarray(value) for name, value in weights_for(kind).items()}
    for name, factor in (times or {}).items():
        weights[name] = np.asarray(weights[name] * factor, weights[name].dtype)
    shape = f"float[1,{ROWS},{WIDTH}]"
    save_model(f"g ({shape} x{inputs}) => ({shape} y) {{ {change(body_of(kind))} }}", path, 13, initializers=weights)
    model = onnx.load(path)
    model.opset_import.add(domain="com.microsoft", version=1)
    onnx.save(model, path, **saving)
    return path


def replacing(old, new):
    def change(text):
        assert old in text
        return text.replace(old, new)

    return change


def in_a_branch(text):
    """As a merged decoder has its layers."""
    taken = f"then_branch = a () => (float[1,{ROWS},{WIDTH}] y) {{ {text} }}"
    return f"y = If<{taken}, else_branch = b () => (float[1,{ROWS},{WIDTH}] other) {{ other = Neg(x) }}>(cached)"


def inputs(seed=0, **more):
    return {"x": np.random.default_rng(seed).standard_normal((1, ROWS, WIDTH), np.float32), **more}
