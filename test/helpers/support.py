"""Cases and comparisons that many test files share."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from f8sub import Float8DynamicConfig, Float8SchemeConfig, Float8Spec, Float8Tensor, PerBlock, PerRow, PerTensor
from f8sub.core.hardware import Gpu

GRANULARITIES = {"tensor": PerTensor(), "row": PerRow(), "block": PerBlock([128, 128])}
each_granularity = pytest.mark.parametrize("granularity", GRANULARITIES.values(), ids=GRANULARITIES)

GPUS = {
    "A100": Gpu("NVIDIA A100", "sm_80", 108, 163 * 1024, (12, 8)),
    "L40S": Gpu("NVIDIA L40S", "sm_89", 142, 99 * 1024, (12, 8)),
    "H100": Gpu("NVIDIA H100", "sm_90", 132, 227 * 1024, (13, 0)),
    "B200": Gpu("NVIDIA B200", "sm_100", 148, 227 * 1024, (13, 0)),
    "MI250": Gpu("AMD Instinct MI250", "gfx90a", 104, 64 * 1024, (6, 4)),
    "MI300": Gpu("AMD Instinct MI300X", "gfx942", 304, 64 * 1024, (6, 4)),
    "MI355": Gpu("AMD Instinct MI355X", "gfx950", 256, 160 * 1024, (7, 0)),
}


def uneven(*shape, dtype=torch.float32, device="cpu", block=128):
    """Normal values whose size changes by up to 16× from block to block along each dimension.

    With plain randn a wrong scale is only a 2% error.
    """
    values = torch.randn(shape)
    for dim, size in enumerate(shape):
        factors = (2 ** (4 * torch.rand(-(-size // block)) - 2)).repeat_interleave(block)[:size]
        values.movedim(dim, -1).mul_(factors)
    return values.to(device, dtype)


def quantized(dense, granularity, **config_options):
    """`dense` as `quantize_` would store it under a dynamic config."""
    config = Float8DynamicConfig(granularity, **config_options)
    settings = {"float8_dtype": config.weight_dtype, "activation": config.activation, "mm_config": config.mm_config}
    return Float8Tensor.from_hp(dense, granularity, **settings)


def static_weight(n, k, group_size=None):
    """Rows in float8, with a random static activation scale for all of K, or for each group."""
    config = Float8SchemeConfig(input=Float8Spec("group" if group_size else "tensor", group_size=group_size))
    weight = Float8Tensor.from_hp(uneven(n, k), activation=config.activation)
    weight.activation_scale.uniform_(0.01, 0.05)
    return weight


def relative_error(actual, expected):
    """‖actual − expected‖ / ‖expected‖. NaN fails every comparison with a bound."""
    assert actual.shape == expected.shape
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    return ((actual - expected).norm() / expected.norm().clamp(min=1e-300)).item()


def assert_exact(actual, expected):
    """Equal values, shape and dtype, after dequantizing either side."""
    actual, expected = (t.dequantize() if isinstance(t, Float8Tensor) else t for t in (actual, expected))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def mean_kl(logits, expected):
    log_q, log_p = (given.flatten(0, -2).float().log_softmax(-1) for given in (logits, expected))
    return F.kl_div(log_q, log_p, log_target=True, reduction="batchmean").item()


def linear_through_float32(layer, x):
    """The same exact products, float32 sums and one rounding, but many times faster on a CPU without bf16 units."""
    if x.is_cpu and not isinstance(layer.weight, Float8Tensor) and layer.bias is None:
        return F.linear(x.float(), layer.weight.float()).to(x.dtype)
    return F.linear(x, layer.weight, layer.bias)


class LiveBytes(TorchDispatchMode):
    """The most memory that was held at once by a model's parameters and by the results of ops."""

    def __init__(self, model):
        super().__init__()
        self.sizes = weakref.WeakKeyDictionary()
        self.peak = self.at_start = self.count(model.parameters())

    def count(self, values):
        for value in values:
            for tensor in (value.qdata, value.scale) if isinstance(value, Float8Tensor) else (value,):
                if isinstance(tensor, torch.Tensor):
                    self.sizes[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        return sum(self.sizes.values())

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        self.peak = max(self.peak, self.count(tree_leaves(result)))
        return result
