"""A fused model beside its unfused twin, and what it means for their calls of `generate` to agree."""

import copy
import functools
from contextlib import contextmanager, nullcontext
from unittest import mock

import torch
import transformers
from models import decoder, token_ids
from support import assert_exact, relative_error

import f8sub
from f8sub.generation import graphs
from f8sub.generation.loop import Loop

PER_ROW = f8sub.Float8DynamicConfig(f8sub.PerRow())
GPU_BOUND = 2e-2  # A GPU sums in another order, which can move an activation to the next code.
# Sharp attention shows a wrong position. Small branches keep a code that moved from moving all those after it.
GAINS = {"q_proj": 4, "k_proj": 4, "o_proj": 1 / 8, "down_proj": 1 / 8}
# The models share their widths, since each new shape compiles kernels on a GPU.
MODELS = {
    "full": ("llama", {}),
    "sliding": ("mistral", {"sliding_window": 6}),
    "mixed": ("ministral", {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}),
}
# transformers would compile its own loop for a static cache on a GPU.
USUAL = {"max_new_tokens": 4, "pad_token_id": 0, "eos_token_id": None, "disable_compile": True}
DETAILS = {"return_dict_in_generate": True, "output_logits": True, "output_scores": True}


class Twins:
    def __init__(self, device, kind="full", config=PER_ROW, filter_fn=None, dtype=torch.bfloat16, **options):
        torch.manual_seed(0)
        model_type, settings = MODELS.get(kind, (kind, {}))
        self.device, self.plain = device, decoder(model_type, head_dim=48, **settings | options).to(device, dtype)
        for name, parameter in self.plain.named_parameters():
            parameter.data.mul_(GAINS.get(name.split(".")[-2], 1))
        f8sub.quantize_(self.plain, config, filter_fn)
        if isinstance(config, f8sub.Float8StaticConfig):
            f8sub.calibrate_(self.plain, [token_ids(32, device, batch=3)])
        self.fused, self.config = copy.deepcopy(self.plain), self.plain.config
        f8sub.fuse_(self.fused)

    def __iter__(self):
        return iter((self.fused, self.plain))

    def prompt(self, length=7, batch=3):
        """The second row is padded on the left."""
        ids = token_ids(length, self.device, batch)
        mask = torch.ones_like(ids)
        ids[1:2, :3] = mask[1:2, :3] = 0
        return {"input_ids": ids, "attention_mask": mask}

    def check(self, inputs, **options):
        """Compare one call, and return the fused model's output."""
        return self.check_script(lambda generate: generate(**inputs, **options))

    def check_script(self, script):
        """Run `script(generate)` for each model under one seed. It may return plain values, which must be equal.

        A GPU's tokens may differ from the unfused model's. There the loop is compared with itself without graphs, and
        the unfused model is made to follow its tokens.
        """
        with counting_loops() as loops:
            result, outputs, state = _play(script, self.fused)
        assert loops.call_count >= len(outputs) > 0, "the fast loop did not run"
        is_gpu = self.device.type == "cuda"
        with without_graphs() if is_gpu else nullcontext():
            expected, expected_outputs, expected_state = _play(script, self.fused if is_gpu else self.plain)
        assert_exact(state, expected_state)
        assert isinstance(result, transformers.utils.ModelOutput) or result == expected
        for output, other in zip(outputs, expected_outputs, strict=True):
            assert_same_output(output, other)
        if is_gpu:
            followed = _play(script, self.plain, [output.sequences for output in outputs])[1]
            logits = (torch.cat([step for output in run for step in output.logits]) for run in (outputs, followed))
            print(f"\nLogits against the unfused model's: {(error := relative_error(*logits)):.4f}")
            assert error < GPU_BOUND
        return result


@functools.cache
def shared(device, kind="full"):
    """For tests that leave the models as they are."""
    with torch.random.fork_rng(devices=[]):
        return Twins(device, kind)


def _play(script, model, sequences=None):
    outputs = []

    def generate(*args, **options):
        options = USUAL | DETAILS | options
        if sequences is not None and len(outputs) < len(sequences):
            options["logits_processor"] = [*options.get("logits_processor", ()), Following(sequences[len(outputs)])]
        output = model.generate(*args, **options)
        outputs.append(copy.copy(output))
        outputs[-1].contents = contents(cache_of(output))  # The next turn changes the cache.
        return output

    torch.manual_seed(1)
    result = script(generate)
    return result, outputs, torch.cuda.get_rng_state() if model.device.type == "cuda" else torch.get_rng_state()


class Following(transformers.LogitsProcessor):
    """It makes `generate` choose these tokens."""

    def __init__(self, sequences):
        self.sequences = sequences

    def __call__(self, ids, scores):
        place = min(ids.shape[1], self.sequences.shape[1] - 1)  # transformers may run one step in vain.
        return torch.full_like(scores, -torch.inf).scatter(1, self.sequences[:, place, None], 0)


def cache_of(output):
    return next(value for value in output.values() if isinstance(value, transformers.Cache))


def contents(cache):
    """Each layer's kind and length, and the keys and values that the next token can attend to."""
    layers = []
    for layer in cache.layers:
        length = int(layer.get_seq_length())
        window = getattr(layer, "window", None)
        states = [part.dequantize() if hasattr(part, "qdata") else part for part in (layer.keys, layer.values)]
        states = [part[:, :, :length][:, :, 1 - window if window else 0 :].clone() for part in states]
        layers.append((type(layer), length, states))
    return layers


def assert_same_contents(actual, expected):
    assert [layer[:2] for layer in actual] == [layer[:2] for layer in expected]
    for ours, theirs in zip(actual, expected, strict=True):
        assert_exact(ours[2], theirs[2])


def assert_same_output(actual, expected):
    assert type(actual) is type(expected) and list(actual) == list(expected)
    for name in "sequences", "logits", "scores":
        assert_exact(getattr(actual, name), getattr(expected, name))
    if hasattr(actual, "contents"):
        assert_same_contents(actual.contents, expected.contents)


def next_turn(inputs, output, length=3):
    """The conversation so far, and some more tokens."""
    ids, mask = output.sequences, inputs["attention_mask"]
    ids = torch.cat([ids, torch.arange(5, 5 + length, device=ids.device).expand(len(ids), -1)], 1)
    return {"input_ids": ids, "attention_mask": torch.cat([mask, torch.ones_like(ids[:, mask.shape[1] :])], 1)}


@contextmanager
def counting_loops():
    counter, run = mock.Mock(), Loop.__call__

    @functools.wraps(run)
    def counted(*args, **kwargs):
        counter()
        return run(*args, **kwargs)

    with mock.patch.object(Loop, "__call__", counted):
        yield counter


def without_graphs():
    """The batch is still padded, and steps still run ahead."""
    return mock.patch.object(graphs.Graphs, "run", lambda _, key, step, inputs, rows: step(*inputs)[:rows].float())


class Recorder:
    """A streamer."""

    def __init__(self, on_put=lambda: None):
        self.seen, self._on_put = [], on_put

    def put(self, tokens):
        assert tokens.is_cpu
        self.seen.append(tokens.tolist())
        self._on_put()

    def end(self):
        self.seen.append("end")


CACHES = {
    "dynamic": lambda config: transformers.DynamicCache(config=config),
    "dynamic without config": lambda config: transformers.DynamicCache(),
    "static": lambda config: transformers.StaticCache(config, max_cache_len=40),
    "float8": lambda config: f8sub.Float8KVCache(config),
    "float8 preallocated": lambda config: f8sub.Float8KVCache(config, 40),
}
