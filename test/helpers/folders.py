"""Checkpoints in other tools' formats, built from their descriptions with plain torch and safetensors."""

import json
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from models import decoder
from safetensors.torch import load_file, save_file
from support import uneven

from f8sub import Float8Spec

ALL = 10**6
TENSOR, CHANNEL, BLOCK = (ALL, ALL), (1, ALL), (128, 128)
STATIC, TOKEN = Float8Spec(), Float8Spec("token", dynamic=True)
GROUPS = Float8Spec("group", dynamic=True, group_size=128)
UP, ATTENTION = "model.layers.0.mlp.up_proj", "model.layers.0.self_attn"


def args(strategy=None, **others):
    return {"num_bits": 8, "type": "float", "strategy": strategy, **others}


def compressed(weights, inputs=None, outputs=None, **settings):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs, "output_activations": outputs}
    return {"quant_method": "compressed-tensors", "config_groups": {"a": group}, "ignore": ["lm_head"], **settings}


def spread(scale, shape, block):
    rows, columns = (torch.arange(size) // length for size, length in zip(shape, block, strict=True))
    return scale[rows][:, columns]


@dataclass
class Fixture:
    """A two-layer Llama with biases, ragged for blocks of 128. Change it, then `write` it."""

    config: dict
    tensors: dict
    weights: dict = field(default_factory=dict)  # What each float8 layer's weight stands for, in float32.
    files: dict = field(default_factory=dict)
    metadata: dict = field(default_factory=dict)

    @classmethod
    def dense(cls, **options):
        model = decoder(attention_bias=True, **options).bfloat16()
        tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        if model.config.tie_word_embeddings:
            del tensors["lm_head.weight"]
        config = model.config.to_dict() | {"architectures": [type(model).__name__], "dtype": "bfloat16"}
        return cls(config, tensors)

    @classmethod
    def float8(cls, settings, block, leaf="weight_scale", stored=lambda scale: scale, per_layer=(), **options):
        fixture = cls.dense(**options)
        fixture.config["quantization_config"] = settings
        for name in [name[:-7] for name in fixture.tensors if name.endswith("_proj.weight")]:
            fixture.quantize(name, block, leaf, stored)
            fixture.tensors |= {f"{name}.{key}": value.clone() for key, value in dict(per_layer).items()}
        return fixture

    def quantize(self, name, block, leaf="weight_scale", stored=lambda scale: scale):
        """Scales are powers of two, so that every dtype holds them."""
        shape = self.tensors[f"{name}.weight"].shape
        values, kernel = uneven(*shape, block=16) / 32, tuple(map(min, shape, block))
        scale = 2 ** (F.max_pool2d(values.abs()[None], kernel, ceil_mode=True)[0] / 448).log2().ceil()
        codes = (values / spread(scale, shape, block)).to(torch.float8_e4m3fn)
        self.tensors |= {f"{name}.weight": codes, f"{name}.{leaf}": stored(scale)}
        self.weights[name] = codes.float() * spread(scale, shape, block)

    def in_each_attention(self, **tensors):
        for layer in range(2):
            self.tensors |= {f"model.layers.{layer}.self_attn.{key}": value.clone() for key, value in tensors.items()}
        return self

    def write(self, folder, shards=1):
        folder.mkdir(exist_ok=True)
        files, names = {"config.json": self.config} | self.files, sorted(self.tensors)
        weight_map = {
            name: f"part{i % shards}.safetensors" if shards > 1 else "model.safetensors" for i, name in enumerate(names)
        }
        for shard in set(weight_map.values()):
            held = {name: self.tensors[name].contiguous() for name in names if weight_map[name] == shard}
            save_file(held, folder / shard, {"format": "pt"} | self.metadata)
        for name, document in (
            files | ({"model.safetensors.index.json": {"weight_map": weight_map}} if shards > 1 else {})
        ).items():
            (folder / name).write_text(json.dumps(document))
        return folder


def tensors_in(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def assert_same_tensors(first, second):
    ours, theirs = tensors_in(first), tensors_in(second)
    assert ours.keys() == theirs.keys()
    for name, tensor in ours.items():
        assert (tensor.dtype, tensor.shape) == (theirs[name].dtype, theirs[name].shape), name
        assert torch.equal(tensor.flatten().view(torch.uint8), theirs[name].flatten().view(torch.uint8)), name


def contents(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
