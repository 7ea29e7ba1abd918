"""Work that folds into a cast, and the row programs that the pass makes of it."""

import torch
import torch.nn.functional as F
from torch._inductor.decomposition import select_decomp_table
from torch.fx.experimental.proxy_tensor import make_fx

from f8sub import Float8DynamicConfig, PerRow, folding, ops
from f8sub.core.rows import program_from_text
from f8sub.ops.gemm.description import make_recipe
from f8sub.tensor import Float8Tensor


def modulated(x, scale, shift):
    return F.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale) + shift


def rms_norm(x, weight):
    values = x.float()
    return weight * (values * torch.rsqrt(values.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def gelu_new(x):
    return 0.5 * x * (1.0 + torch.tanh(0.7978845608028654 * (x + 0.044715 * torch.pow(x, 3.0))))


def _flux(x, y, sample, vector):
    gate, scale, shift = sample[:, None].chunk(3, -1)
    return modulated(total := x + gate * y, scale, shift), total


def _wan(x, y, sample, vector):
    gate, scale, shift = (sample.float() + 0.1)[:, None].chunk(3, -1)
    total = (x.float() + y * gate).type_as(x)
    return modulated(total.float(), scale, shift).type_as(x), total


# Each takes `inputs_of`, and returns what is cast and then what else is read.
WORK = {
    "flux": _flux,
    "wan": _wan,
    "vit": lambda x, y, sample, vector: (F.layer_norm(total := x + y, x.shape[-1:], vector, vector.flip(0)), total),
    "llama": lambda x, y, sample, vector: (rms_norm(x, vector),),
    "gelu": lambda x, *others: (F.gelu(x),),
    "joined": lambda x, y, *others: (torch.cat([y[..., : y.shape[-1] // 4], F.gelu(x, approximate="tanh")], -1),),
    "swiglu": lambda x, y, *others: (F.silu(x) * y,),
    "quick gelu": lambda x, *others: (x * torch.sigmoid(1.702 * x),),
    "one number a row": lambda x, y, sample, vector: ((F.relu(x) - y[..., :1]) / (2 + y[..., 1:2] ** 2),),
}


def inputs_of(batch, tokens, width, dtype=torch.bfloat16, device="cpu"):
    """Two activations, three vectors for each sample, and one for all."""
    shapes = (batch, tokens, width), (batch, tokens, width), (batch, 3 * width), (width,)
    return [torch.randn(shape, dtype=dtype, device=device) for shape in shapes]


def product(x, config=Float8DynamicConfig(PerRow()), seed=0):  # noqa: B008
    """A marked product, as torch.compile traces it, with a weight that depends only on the seed."""
    with torch.utils._python_dispatch._disable_current_modes():
        dense = torch.randn(32, x.shape[-1], generator=torch.Generator().manual_seed(seed)).to(x.device, x.dtype)
        weight = Float8Tensor.from_hp(dense, config.granularity[1], activation=config.activation)
    recipe = make_recipe(weight._grid.axes, None, config.activation, weight.mm_config, x.dtype, None, None)
    return ops.linear(
        x.reshape(-1, x.shape[-1]), None, weight.qdata, weight.scale, None, None, folding.marked(recipe, b"")
    )


def traced(function, inputs):
    module = make_fx(function, select_decomp_table(), "fake", _allow_non_fake_inputs=True)(*inputs)
    module.graph.eliminate_dead_code()
    return module


def folded(function, inputs):
    """Inductor's graph of a function after the pass, and the pass's counts."""
    module = traced(function, inputs)
    counts = folding.fold_(module.graph)
    module.graph.lint()
    module.recompile()
    return module, counts


def program_of(work, inputs, config=Float8DynamicConfig(PerRow())):  # noqa: B008
    """The row program of some work, and the tensors that it gets."""

    def function(*inputs):
        x, *others = work(*inputs)
        return product(x, config), *others

    module, _ = folded(function, inputs)
    (node,) = module.graph.find_nodes(op="call_function", target=ops.cast_rows)
    interpreter = torch.fx.Interpreter(module, garbage_collect_values=False)
    interpreter.run(*inputs)
    return program_from_text(node.args[1]), tuple(interpreter.env[given] for given in node.args[0])
