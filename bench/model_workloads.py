"""One contender on one workload of bench/model.py.

A dozen 8B models do not fit on a card. So a model's layers share one layer's memory while it compiles or waits, and
get weights of their own for each measurement. The parameters are distinct throughout, and the graph is the same.
"""

import contextlib
import statistics
import time
from typing import NamedTuple

import torch
from timer import BF16_FLOPS, BYTES_PER_SECOND, FLOAT8_FLOPS
from torch.profiler import ProfilerActivity
from transformers import LlamaConfig, LlamaForCausalLM, StaticCache
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRotaryEmbedding

import f8sub

ROUNDS = 5


class Shape(NamedTuple):
    batch: int
    tokens: int  # In one step.
    context: int  # Tokens in the cache before the step.
    cache: int
    steps: int  # In one timed round.


SHAPES = {
    "decode": Shape(1, 1, 256, 512, 20),
    "decode32": Shape(32, 1, 256, 512, 10),
    "prefill": Shape(1, 4096, 0, 4096, 1),
    "long": Shape(16, 1, 8182, 8192, 10),
}


def llama_config(options):
    hidden, intermediate, heads, vocabulary = (192, 320, 4, 512) if options.tiny else (4096, 14336, 32, 128256)
    return LlamaConfig(
        hidden_size=hidden,
        intermediate_size=intermediate,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4,
        vocab_size=vocabulary,
        num_hidden_layers=options.layers,
        max_position_embeddings=8192,
        rms_norm_eps=1e-5,
        attn_implementation="sdpa",
    )


def quantize_(layer, contender):
    if contender == "torchao":
        from torchao import quantization

        granularity = quantization.PerRow()
        if next(layer.parameters()).is_cpu:  # It refuses a CPU, where PerTensor runs well enough to try this script.
            quantization.quant_api._check_hardware_support = lambda granularity: None
            granularity = quantization.PerTensor()
        config = quantization.Float8DynamicActivationFloat8WeightConfig(granularity=granularity)
        quantization.quantize_(layer, config)
    elif contender != "bf16":
        f8sub.quantize_(layer, f8sub.Float8DynamicConfig(f8sub.PerRow()))


def stored_bytes(tensors):
    """By allocation, so that views count once and copies twice."""
    leaves = [leaf for t in tensors for leaf in ((t.qdata, t.scale) if hasattr(t, "qdata") else (t,))]
    return sum({leaf.untyped_storage().data_ptr(): leaf.untyped_storage().nbytes() for leaf in leaves}.values())


class Steps:
    """Compiled steps, replayed from a CUDA graph. The model, its cache and its input are equal for every contender."""

    def __init__(self, contender, name, options):
        self.contender, self.name, self.shape = contender, name, SHAPES[name]
        self.device, self.config = torch.device(options.device), llama_config(options)
        # Inductor's C++ for a CPU takes minutes to build, and says nothing about a GPU.
        self.compiler = {} if options.device == "cuda" else {"backend": "aot_eager", "mode": "default"}
        if options.tiny:
            self.shape = self.shape._replace(tokens=min(self.shape.tokens, 64), steps=min(self.shape.steps, 8))
        self._build_model()
        size = self.shape.batch, self.shape.tokens
        self.ids = torch.randint(self.config.vocab_size, size, generator=self._generator(0), device=self.device)
        self._build_cache()
        self._release_memory()

    def _build_cache(self):
        self.cache = StaticCache(self.config, self.shape.cache)
        heads = self.config.num_key_value_heads, self.config.head_dim
        self.cache.early_initialization(self.shape.batch, *heads, torch.bfloat16, self.device)
        generator = self._generator(1)
        for layer in self.cache.layers:
            layer.keys.normal_(generator=generator)
            layer.values.normal_(std=4, generator=generator)  # Attention's average then still shows in the logits.

    def _generator(self, seed):
        return torch.Generator(self.device).manual_seed(seed)

    def _random(self, shape, std, seed):
        values = torch.empty(shape, dtype=torch.bfloat16, device=self.device)
        return values.normal_(std=std, generator=self._generator(seed))

    def _random_layer(self, index):
        with torch.device("meta"):
            layer = LlamaDecoderLayer(self.config, index).requires_grad_(False)
        state = {}
        for seed, (key, like) in enumerate(layer.state_dict().items(), start=100 * (index + 1)):
            values = self._random(like.shape, like.shape[-1] ** -0.5, seed)
            state[key] = values if like.dim() == 2 else values + 1
        layer.load_state_dict(state, assign=True)
        quantize_(layer, self.contender)
        return layer

    def _build_model(self):
        with torch.device("meta"):
            self.model = LlamaForCausalLM(self.config).requires_grad_(False).eval()
        self.model.model.rotary_emb = LlamaRotaryEmbedding(self.config).to(self.device)
        width = self.config.hidden_size
        self.head = self._random((self.config.vocab_size, width), width**-0.5, 2)
        self.model.lm_head.load_state_dict({"weight": self.head}, assign=True)
        self.model.model.norm.load_state_dict({"weight": self.head.new_ones(width)}, assign=True)
        layer = self._random_layer(0)
        if self.contender == "fused":
            f8sub.fuse_(layer)
        self.shared_layer = layer.state_dict()
        self._share_weights()
        if self.contender == "fused" and (report := f8sub.fuse_(self.model)).skipped:
            raise RuntimeError(str(report))

    def _share_weights(self):
        self.model.model.embed_tokens.load_state_dict({"weight": self.head}, assign=True)
        for layer in self.model.model.layers:
            layer.load_state_dict(self.shared_layer, assign=True)

    @contextlib.contextmanager
    def real_weights(self):
        try:
            self.model.model.embed_tokens.load_state_dict({"weight": self._random(self.head.shape, 1, 3)}, assign=True)
            for index, layer in enumerate(self.model.model.layers):
                layer.load_state_dict(self._random_layer(index).state_dict(), assign=True)
            with torch.compiler.set_stance("fail_on_recompile"):
                yield
        finally:
            self._share_weights()
            self._release_memory()

    def weight_bytes(self):
        return stored_bytes([weight for weight in self.model.model.layers.parameters() if weight.dim() == 2])

    def floor_seconds(self, tokens, context):
        """One step of a float8 model, if only its bytes or only its arithmetic took time."""
        config, batch = self.config, self.shape.batch
        weights = sum(weight.numel() for weight in self.model.model.layers.parameters())
        cached = 2 * config.num_hidden_layers * batch * context * config.num_key_value_heads * config.head_dim
        reading = (weights + 2 * self.head.numel() + 2 * cached) / BYTES_PER_SECOND
        attention = 4 * config.num_hidden_layers * config.hidden_size * batch * tokens * (context + tokens / 2)
        return max(reading, 2 * weights * batch * tokens / FLOAT8_FLOPS + attention / BF16_FLOPS)

    def _rewind(self):
        """Each step, replayed or not, advances the cache's length on the device."""
        for layer in self.cache.layers:
            layer.cumulative_length.fill_(self.shape.context)

    def _wall_seconds(self, call):
        self._rewind()
        self._synchronize()
        start = time.perf_counter()
        call()
        self._synchronize()
        return time.perf_counter() - start

    def _synchronize(self):
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def _release_memory(self):
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def compile(self):
        """Returns the seconds that the first call took."""
        self.compiled = torch.compile(self.model, fullgraph=True, dynamic=False, **self.compiler)
        seconds = self._wall_seconds(lambda: self._step(self.compiled))
        self._release_memory()
        return seconds

    def measure(self):
        """Yields (figure, seconds a step, the floor's seconds, logits)."""
        floor = self.floor_seconds(self.shape.tokens, self.shape.context)
        replay = self._captured()
        rounds = [self._device_seconds(replay) for _ in range(ROUNDS)]
        yield self.name, statistics.median(rounds), floor, self._logits(replay)
        if self.name == "decode":
            logits = self._logits(lambda: self._step(self.model))
            rounds = [self._wall_seconds(lambda: self._step(self.model)) for _ in range(4 * ROUNDS)]
            yield "eager", statistics.median(rounds), floor, logits

    def top_kernels(self, count=20):
        """(name, calls a step, µs a step), by total time."""
        replay, steps = self._captured(), self.shape.steps
        on_gpu = self.device.type == "cuda"
        self._rewind()
        self._synchronize()
        with torch.profiler.profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as profile:
            for _ in range(steps):
                replay()
            self._synchronize()
        totals = [(e, e.self_device_time_total if on_gpu else e.self_cpu_time_total) for e in profile.key_averages()]
        totals.sort(key=lambda total: -total[1])
        return [(event.key, event.count / steps, total / steps) for event, total in totals[:count] if total]

    def _step(self, model):
        return model(input_ids=self.ids, past_key_values=self.cache, use_cache=True, logits_to_keep=1).logits

    def _logits(self, step):
        self._rewind()
        return step()[:4].float().cpu().numpy()

    def _captured(self):
        self._wall_seconds(lambda: self._step(self.compiled))
        if self.device.type != "cuda":
            return lambda: self._step(self.compiled)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            logits = self._step(self.compiled)

        def replay():
            graph.replay()
            return logits

        return replay

    def _device_seconds(self, replay):
        steps = self.shape.steps
        if self.device.type != "cuda":
            return self._wall_seconds(lambda: [replay() for _ in range(steps)]) / steps
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        self._rewind()
        replay()  # Keeps the card busy while the timed replays are being launched.
        self._rewind()
        start.record()
        for _ in range(steps):
            replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / steps
