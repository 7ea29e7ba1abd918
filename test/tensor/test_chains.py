import random

import pytest
import torch
import torch.nn.functional as F
from chains import matrix_chain, small_chain
from support import GRANULARITIES, quantized, relative_error, uneven

from f8sub import Float8Tensor


@pytest.mark.mostly_slow(quick=1)
@pytest.mark.parametrize("first_seed", range(0, 400, 100))
def test_chains_of_views_and_writes_are_exact(first_seed):
    for seed in range(first_seed, first_seed + 100):
        with torch.inference_mode(seed % 4 == 0):
            small_chain(seed)


@pytest.mark.slow
@pytest.mark.parametrize("mx_rule", ["ceil", "floor"])
def test_chains_with_mx_scales_are_exact(mx_rule):
    for seed in range(150):
        with torch.inference_mode(seed % 4 == 0):
            small_chain(seed, mx_rule=mx_rule)


@pytest.mark.mostly_slow(quick=12)
@pytest.mark.parametrize("seed", range(48))
def test_the_weight_that_a_chain_leaves_feeds_linear(seed, device):
    torch.manual_seed(seed)
    rng = random.Random(seed)
    granularity = list(GRANULARITIES.values())[seed % 3]
    dtype, bound = [(torch.bfloat16, 6e-3), (torch.float32, 1e-3)][seed // 3 % 2]
    is_dynamic = seed // 6 % 4 != 3
    dense = uneven(rng.choice([384, 500, 640]), rng.choice([512, 576, 1000]), dtype=dtype, device=device)
    weight = matrix_chain((quantized if is_dynamic else Float8Tensor.from_hp)(dense, granularity), seed)

    on_cpu = weight.to("cpu", copy=True)
    for tokens in (3, 200):
        x = uneven(tokens, weight.shape[1], dtype=dtype)
        out = F.linear(x.to(device), weight)
        assert out.dtype == dtype
        assert relative_error(out, F.linear(x, on_cpu)) < bound
        unquantized = F.linear(x.float(), on_cpu.dequantize(torch.float32))
        assert relative_error(out, unquantized) < (0.05 if is_dynamic else bound)
