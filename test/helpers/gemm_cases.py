"""The products that every backend is held to, and that every kernel target is compiled for."""

import dataclasses
from collections.abc import Callable

import torch
from support import GRANULARITIES, uneven

from f8sub import Float8DynamicConfig, Float8MMConfig, Float8Tensor, MXFP8Config, PerBlock, PerRow, PerTensor, linear

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
STATIC = {"is_static": True}
MX_BLOCKS = PerBlock([1, 32])


@dataclasses.dataclass
class Case:
    granularity: str
    m: int
    n: int
    k: int
    dtype: torch.dtype = BF16
    bias: bool = True
    weight_only: bool = False
    view: Callable = lambda weight: weight  # Applied to the n×k weight.
    x_view: Callable = lambda x: x  # Applied to a dense x that fits the viewed weight.
    config: dict = dataclasses.field(default_factory=dict)
    mm: dict = dataclasses.field(default_factory=dict)
    activation: dict = dataclasses.field(default_factory=dict)  # Changes to the config's activation spec.
    output: dict = dataclasses.field(default_factory=dict)  # Options of `linear`.

    def call(self, x, weight, bias):
        return linear(x, weight, bias, **self.output)

    def build(self, device, backend):
        """x, weight and bias, with the same values on every call and device."""
        weight = self.weight(device, backend)
        x = self.x_view(uneven(self.m, weight.shape[1], dtype=self.dtype, device=device, block=32))
        bias = torch.randn(2 * len(weight), dtype=self.dtype).to(device)[::2] if self.bias else None
        return x, weight, bias

    def weight(self, device, backend, *experts):
        torch.manual_seed(0)
        is_mx = self.granularity == "mx"
        granularity = MX_BLOCKS if is_mx else GRANULARITIES[self.granularity]
        config = MXFP8Config(**self.config) if is_mx else Float8DynamicConfig(granularity, **self.config)
        dense = uneven(*experts, self.n, self.k, dtype=self.dtype, block=32 if is_mx else 128) / 16
        if experts:
            dense *= 2 ** torch.linspace(-2, 2, *experts)[:, None, None]
        weight = Float8Tensor.from_hp(
            dense,
            PerBlock([self.n, self.k]) if experts and self.granularity == "tensor" else granularity,
            float8_dtype=config.weight_dtype,
            activation=None if self.weight_only else dataclasses.replace(config.activation, **self.activation),
            mm_config=Float8MMConfig(**self.mm, backend=backend),
            mx_rule=config.mx_rule if is_mx else None,
        )
        if weight.activation_scale is not None:
            weight.activation_scale.uniform_(0.02, 0.1)
        return self.view(weight.to(device))


@dataclasses.dataclass
class GroupedCase(Case):
    """`m` lists each expert's rows."""

    spare: int = 0  # Rows that no expert owns.

    def call(self, x, weight, offsets):
        return torch._grouped_mm(x, weight.mT, offsets)

    def build(self, device, backend):
        weight = self.weight(device, backend, len(self.m))
        settings = {"activation": weight.activation, "mm_config": weight.mm_config}
        if weight.activation_scale is not None:
            scales = torch.rand(len(self.m), len(weight.activation_scale)) * 0.1 + 0.02
            settings["activation_scale"] = scales.to(device)
        if weight.activation_scale is not None or self.granularity == "tensor":  # Its blocks become whole axes.
            weight = Float8Tensor(weight.qdata, weight.scale, weight.block_size, weight.dtype, **settings)
        x = self.x_view(uneven(sum(self.m) + self.spare, weight.shape[2], dtype=self.dtype, device=device, block=8))
        return x, weight, torch.tensor(self.m).cumsum(0).to(device, torch.int32)


def _mx_codes(x):
    return Float8Tensor.from_hp(x, MX_BLOCKS, mx_rule="ceil")


def _codes(granularity):
    return lambda x: Float8Tensor.from_hp(x, granularity)


def _codes_from_column_16(x):
    return Float8Tensor.from_hp(torch.cat([x[:, :16], x], 1), PerBlock([1, 128]))[:, 16:]


def _fused(weight):
    """Parts with different scales, joined at an unaligned row."""
    settings = {"activation": weight.activation, "mm_config": weight.mm_config}
    return torch.cat([weight[:40], Float8Tensor.from_hp(weight[40:].dequantize() * 4, PerTensor(), **settings)])


def _per_granularity(g):
    return {
        "one-token": Case(g, 1, 256, 512),
        "few-tokens": Case(g, 19, 144, 1024, FP16, bias=False),
        "many-tokens": Case(g, 203, 272, 512),
        "float32": Case(g, 132, 128, 512, FP32),
        "k576": Case(g, 68, 192, 576, FP32),
        "k576-padded": Case(g, 68, 192, 576, mm={"pad_inner_dim": True}),
        "k496": Case(g, 68, 192, 496),
        "k200-padded": Case(g, 70, 256, 200, FP32, mm={"pad_inner_dim": True}),
        "ragged-few": Case(g, 3, 131, 203, FP32),
        "ragged-many": Case(g, 131, 77, 333, FP16),
        "fast": Case(g, 72, 128, 512, mm={"use_fast_accum": True}),
        "row-shard": Case(g, 80, 384, 512, FP32, view=lambda w: w[67:323]),
        "aligned-row-shard": Case(g, 80, 384, 512, view=lambda w: w[128:]),
        "k-shard-few": Case(g, 5, 160, 640, FP32, view=lambda w: w[:, 192:]),
        "k-shard-many": Case(g, 70, 160, 640, FP32, view=lambda w: w[3:, 37:600]),
        "cloned-k-shard": Case(g, 72, 160, 1024, view=lambda w: w[:, 512:].clone()),
        "stepped": Case(g, 9, 400, 600, FP32, view=lambda w: w[1::3, 5::3]),
        "transposed-weight": Case(g, 70, 272, 144, view=lambda w: w.t()),
        "column-major-weight": Case(g, 7, 144, 256, FP32, view=lambda w: w.t().contiguous().t()),
        "column-major-x": Case(g, 72, 64, 512, x_view=lambda x: x.t().contiguous().t()),
        "weight-only-few": Case(g, 2, 200, 576, weight_only=True),
        "weight-only-many": Case(g, 130, 200, 384, FP16, weight_only=True),
        "weight-only-float32": Case(g, 40, 130, 300, FP32, weight_only=True, view=lambda w: w[:, 7:]),
        "weight-only-one-token": Case(g, 1, 1000, 2048, weight_only=True, bias=False),
        "folded": Case(g, 3, 203, 4096),
        "long-k": Case(g, 60, 136, 5008, FP16),
        "e5m2-activations": Case(g, 68, 64, 512, config={"activation_dtype": E5M2}),
    }


CASES = {f"{g}-{name}": case for g in (*GRANULARITIES, "mx") for name, case in _per_granularity(g).items()} | {
    "e5m2-weight": Case("row", 68, 64, 256, config={"weight_dtype": E5M2}),
    "e5m2-both": Case("row", 8, 64, 256, config={"activation_dtype": E5M2, "weight_dtype": E5M2}),
    "e5m2-weight-only": Case("block", 8, 64, 256, weight_only=True, config={"weight_dtype": E5M2}),
    "bounded": Case("row", 68, 64, 256, config={"activation_value_lb": 4, "activation_value_ub": 9}),
    "powers-of-two": Case("block", 68, 256, 512, activation={"rounds_up": True}),
    "static-one-token": Case("tensor", 1, 256, 1024, activation=STATIC),
    "static-many-tokens": Case("tensor", 203, 272, 512, activation=STATIC),
    "static-rows": Case("row", 19, 144, 400, FP16, activation=STATIC | {"token_block": 0}),
    "static-groups": Case("block", 68, 256, 512, activation=STATIC),
    "static-groups-shard": Case("block", 5, 160, 640, FP32, activation=STATIC, view=lambda w: w[3:, 200:]),
    "static-groups-stepped": Case("block", 5, 160, 640, FP32, activation=STATIC, view=lambda w: w[:, ::2]),
    "one-block": Case("block", 68, 128, 128, FP32),
    "one-feature": Case("row", 5, 1, 16),
    "one-column": Case("row", 70, 16, 1, FP32),
    "fused-tensors": Case("tensor", 68, 112, 256, view=_fused),
    "refined-to-1x32": Case("block", 68, 160, 256, FP32, view=lambda w: w.refine((1, 32))),
    "refined-too-fine": Case("block", 6, 160, 256, FP32, view=lambda w: w.refine((128, 8))),
    "too-fine-for-64-tokens": Case("row", 64, 9200, 256, weight_only=True, view=lambda w: w.refine((1, 16))),
    "rows-with-k-blocks": Case("row", 6, 160, 256, FP32, view=lambda w: w.refine((1, 64))),
    "given-row-codes": Case("tensor", 68, 64, 256, x_view=_codes(PerRow())),
    "given-tensor-codes": Case("row", 68, 64, 256, x_view=_codes(PerTensor())),
    "given-group-codes": Case("block", 68, 256, 512, x_view=_codes(PerBlock([1, 128]))),
    "given-block-codes": Case("row", 200, 64, 300, FP32, x_view=_codes(PerBlock([128, 128]))),
    "given-column-codes": Case("block", 6, 64, 300, FP32, x_view=_codes(PerRow(0))),
    "given-shifted-codes": Case("block", 68, 64, 300, x_view=_codes_from_column_16),
    "given-mx-codes": Case("mx", 68, 64, 304, x_view=_mx_codes),
    "given-mx-codes-for-rows": Case("row", 5, 64, 256, x_view=_mx_codes),
    "given-row-codes-for-mx": Case("mx", 5, 64, 256, x_view=_codes(PerRow())),
    "mx-floor-e5m2": Case("mx", 8, 64, 256, config={"mx_rule": "floor", "weight_dtype": E5M2}),
    "mx-one-block": Case("mx", 8, 64, 32),
    "mx-unaligned-scales": Case("mx", 8, 64, 640, view=lambda w: w[:, 32:544]),
    "large-tiles-row": Case("row", 1100, 1040, 256),
    "large-tiles-block": Case("block", 1100, 1040, 256),
    "large-tiles-weight-only": Case("block", 1100, 1040, 256, weight_only=True),
}


def _hopper_tiles(g):
    return {
        "weight-only-tiles": Case(g, 600, 2952, 592, weight_only=True),
        "several-tiles-each": Case(g, 700, 6664, 272, bias=False),
        "tiles-of-64": Case(g, 130, 4104, 400),
        "tiles-of-128": Case(g, 250, 5000, 384, FP32),
        "tiles-of-192": Case(g, 1000, 6000, 144, FP16),
        "fast-tiles": Case(g, 1000, 4000, 272, mm={"use_fast_accum": True}),
        "decoding-tiles-of-64": Case(g, 130, 4104, 400, FP16, weight_only=True),
        "tall-stream": Case(g, 50, 17000, 400),
        "tall-decoding-stream": Case(g, 64, 17000, 1040, weight_only=True),
        "decoding-tiles-of-192": Case(g, 760, 4000, 272, weight_only=True),
        "decoding-tiles-of-256": Case(g, 1000, 4000, 272, weight_only=True, bias=False),
    }


# Large enough to reach each tile of the Hopper kernels, and so too slow for the interpreter.
LARGE_CASES = {f"{g}-{name}": case for g in ("row", "block", "mx") for name, case in _hopper_tiles(g).items()} | {
    "tensor-tiles": Case("tensor", 700, 6664, 272),
    "row-tail": Case("row", 2000, 7000, 400, bias=False),
    "row-fast-tail": Case("row", 2000, 7000, 272, mm={"use_fast_accum": True}),
    "block-tail": Case("block", 1000, 6024, 400),
    "block-more-steps-than-lanes": Case("block", 250, 4008, 8336),
    "fused-tensors-tiles": Case("tensor", 300, 4104, 256, view=_fused),
    "k-shard-tiles": Case("row", 300, 4104, 512, view=lambda w: w[8:, 128:400]),
    "e5m2-tiles": Case("row", 300, 4104, 256, config={"activation_dtype": E5M2, "weight_dtype": E5M2}),
    "given-group-codes-tiles": Case("block", 301, 4104, 384, x_view=_codes(PerBlock([1, 128]))),
    "given-mx-codes-tiles": Case("mx", 301, 4104, 384, x_view=_mx_codes),
    "mx-aligned-tiles-of-256": Case("mx", 1000, 4000, 512),
    "very-long-k": Case("block", 4, 256, 40960),
    "wide-few-tokens": Case("block", 33, 8704, 512),
}

_FEW, _MANY = [0, 3, 1, 0, 0, 17, 2], [130, 0, 61, 1, 256, 0]
GROUPED_CASES = {
    **{f"grouped-{g}-few": GroupedCase(g, _FEW, 136, 272, spare=2) for g in (*GRANULARITIES, "mx")},
    "grouped-many": GroupedCase("block", _MANY, 136, 200, FP32, spare=150),
    "grouped-weight-only": GroupedCase("block", _FEW, 136, 200, FP16, weight_only=True),
    "grouped-static": GroupedCase("tensor", _FEW, 40, 64, activation=STATIC, spare=1),
    "grouped-static-groups": GroupedCase("block", _FEW, 40, 300, activation=STATIC),
    "grouped-given-codes": GroupedCase("row", _FEW, 40, 64, x_view=_codes(PerBlock([16, 32]))),
    "grouped-shard": GroupedCase("block", _FEW, 200, 300, view=lambda w: w[:, 67:, 37:]),
    "grouped-none-routed": GroupedCase("row", [0, 0], 40, 64, spare=3),
}
_ROUTED = [(expert * 97) % 301 * (expert % 5 > 0) for expert in range(24)]
LARGE_GROUPED_CASES = {
    **{f"routed-{g}-few": GroupedCase(g, _FEW, 136, 272, spare=2) for g in (*GRANULARITIES, "mx")},
    **{f"routed-{g}": GroupedCase(g, _ROUTED, 1000, 384, spare=131) for g in (*GRANULARITIES, "mx")},
    "routed-block-tiles-of-256": GroupedCase("block", _ROUTED, 1536, 256),
    "routed-fast": GroupedCase("row", _ROUTED, 1336, 272, FP16, mm={"use_fast_accum": True}),
    "routed-row-tiles-of-256": GroupedCase("row", _ROUTED, 1536, 384),
    "routed-float32": GroupedCase("block", _MANY, 260, 256, FP32),
    "routed-weight-only": GroupedCase("block", _ROUTED, 520, 272, weight_only=True),
    "routed-static": GroupedCase("block", _MANY, 136, 256, activation=STATIC),
    "routed-shard": GroupedCase("row", _MANY, 512, 512, view=lambda w: w[:, 256:, 128:]),
    "routed-none": GroupedCase("row", [0, 0], 64, 64, spare=3),
}

_OUTPUTS = {
    "given": {"out_scale": 0.25},
    "16": {"out_group_size": 16, "out_float8_dtype": E5M2},
    "32-mx": {"out_group_size": 32, "out_mx_rule": "ceil"},
    "128-stochastic": {"out_group_size": 128, "seed": 7},
}
OUTPUT_CASES = {
    f"out-{name}-{case.granularity}": dataclasses.replace(case, output=output)
    for name, output in _OUTPUTS.items()
    for case in (Case("row", 3, 203, 256), Case("block", 70, 256, 256, FP16, bias=False))
}
LARGE_OUTPUT_CASES = {
    f"out-{name}-{case.granularity}-{case.m}": dataclasses.replace(case, output=output)
    for name, output in _OUTPUTS.items()
    for case in (
        Case("row", 3, 1003, 2048),
        Case("block", 40, 1024, 512, bias=False),
        Case("tensor", 1000, 4016, 256),
        Case("block", 300, 4096, 256, FP32, bias=False),
        *([Case("block", 1000, 6016, 256)] if "128" in name else []),  # It has a tail.
        *([] if "128" in name else [Case("mx", 600, 2960, 256)]),
    )
}
ALL_CASES = CASES | LARGE_CASES | GROUPED_CASES | LARGE_GROUPED_CASES | OUTPUT_CASES | LARGE_OUTPUT_CASES
