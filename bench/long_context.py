"""Times a decoding step of Llama-3.1-8B's shape at batch 16 with 8192 tokens of context. Prints Markdown.

Weights and caches are random, and the same for every contender. Each step is compiled, and replayed from a CUDA graph.
"""

import argparse
import time

import numpy
import torch
import torch.nn.functional as F
from model import WORST_LOGIT_ERROR
from model_workloads import Steps, stored_bytes
from timer import prepare_together_measure_alone
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

import f8sub

CONTENDERS = {
    "grouped": "bf16, grouped SDPA under the mask",
    "unmasked": "bf16, grouped SDPA without a mask",
    "float8": "f8sub, fused PerRow and `Float8KVCache`",
}


def grouped_attention(module, query, key, value, attention_mask, scaling, **options):
    """Under a mask, transformers' own would copy the cache for each query head."""
    out = F.scaled_dot_product_attention(query, key, value, attention_mask, scale=scaling, enable_gqa=True)
    return out.transpose(1, 2), None


def unmasked_attention(module, query, key, value, attention_mask, scaling, **options):
    """torch's fastest kernel. It also attends to the last few slots, which a real step would have to hide."""
    return F.scaled_dot_product_attention(query, key, value, scale=scaling, enable_gqa=True).transpose(1, 2), None


class LongSteps(Steps):
    def __init__(self, variant, options):
        self.variant = variant
        super().__init__("fused" if variant == "float8" else "bf16", "long", options)
        if variant == "unmasked":
            AttentionInterface.register("unmasked", unmasked_attention)
            self.config._attn_implementation = "unmasked"
        elif variant == "grouped":
            AttentionInterface.register("grouped", grouped_attention)
            AttentionMaskInterface.register("grouped", sdpa_mask)
            self.config._attn_implementation = "grouped"

    def _build_cache(self):
        super()._build_cache()
        if self.variant == "float8":
            dense, self.cache = self.cache, f8sub.Float8KVCache(self.config, self.shape.cache)
            for index, layer in enumerate(dense.layers):
                self.cache.update(layer.keys, layer.values, index)

    def _rewind(self):
        if self.variant != "float8":
            return super()._rewind()
        for layer in self.cache.layers:
            layer.length.fill_(self.shape.context)

    def cache_bytes(self):
        return stored_bytes([states for layer in self.cache.layers for states in (layer.keys, layer.values)])

    def peak_bytes(self):
        """During a step, less the spare layer that this benchmark keeps."""
        if self.device.type != "cuda":
            return float("nan")
        torch.cuda.reset_peak_memory_stats()
        self._wall_seconds(lambda: self._step(self.compiled))
        return torch.cuda.max_memory_allocated() - stored_bytes(self.shared_layer.values())


def prepare(job):
    variant, options = job
    steps = LongSteps(variant, options)
    compiling = steps.compile()

    def measure():
        with steps.real_weights():
            peak = steps.peak_bytes()
            ((_, seconds, _, logits),) = steps.measure()
            kernels = steps.top_kernels(16) if options.profile else []
        return seconds, steps.cache_bytes(), peak, compiling, logits, kernels

    return measure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tiny", action="store_true", help="a narrow model, to try this script on a CPU")
    parser.add_argument("--profile", action="store_true", help="also list each contender's longest kernels")
    options, start = parser.parse_args(), time.monotonic()
    jobs = [(name, options) for name in CONTENDERS]
    if options.device == "cuda":
        results = prepare_together_measure_alone(prepare, jobs, len(jobs))
    else:
        results = [prepare(job)() for job in jobs]
    best_dense, expected = min(results[0][0], results[1][0]), results[0][4]
    print("| | ms a step | speed-up | cache, GB | peak memory, GB | compile, s | logit error |\n" + "|---" * 7 + "|")
    for index, title in enumerate(CONTENDERS.values()):
        seconds, cache, peak, compiling, logits, _ = results[index]
        error = numpy.linalg.norm(logits - expected) / numpy.linalg.norm(expected)
        figures = f"{seconds * 1e3:.2f} | {best_dense / seconds:.2f}× | {cache / 1e9:.2f} | {peak / 1e9:.1f}"
        print(f"| {title} | {figures} | {compiling:.0f} | {error:.3f}{'' if error < WORST_LOGIT_ERROR else ' WRONG'} |")
    for index, title in enumerate(CONTENDERS.values()):
        for name, calls, microseconds in results[index][5]:
            print(f"{title[:4]} {index}: {microseconds:7.0f} µs in {calls:4.0f} calls of {name[:70]}")
    print(f"\n{options.layers} layers; {time.monotonic() - start:.0f} s in all")


if __name__ == "__main__":
    with torch.no_grad():
        main()
