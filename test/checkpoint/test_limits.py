"""A hostile or damaged folder gets an exact answer or a CheckpointError."""

import json

import pytest
import torch
from folders import CHANNEL, UP, Fixture, args, compressed
from hypothesis import given, settings
from mutations import mutated
from safetensors.torch import load
from support import assert_exact

from f8sub import open_checkpoint
from f8sub.checkpoint import limits
from f8sub.checkpoint.budget import Budget
from f8sub.checkpoint.documents import CheckpointError
from f8sub.checkpoint.headers import read_header


@pytest.fixture
def fixture():
    sizes = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32}
    return Fixture.float8(compressed(args("channel"), args("token", dynamic=True)), CHANNEL, **sizes)


def split(file):
    data = file.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    return data[8:end].rstrip(), data[end:]


def join(file, header, body):
    file.write_bytes(len(header).to_bytes(8, "little") + header + body)


def with_entry(name, **entry):
    entry = {"dtype": "U8", "shape": [0], "data_offsets": [0, 0]} | entry
    return lambda header, body: (header[:-1] + f',"{name}":{json.dumps(entry)}}}'.encode(), body)


def with_notes(notes):
    def change(header, body):
        entries = {name: entry for name, entry in json.loads(header).items() if name != "__metadata__"}
        return f'{{"__metadata__":{{{notes}}},{json.dumps(entries)[1:]}'.encode(), body

    return change


def after_a_hole(header, body):
    return with_entry("extra", shape=[1], data_offsets=[len(body) + 1, len(body) + 2])(header, body + b"00")


HEADERS = {
    "after its last tensor": lambda header, body: (header, body + b"0"),
    "hole of 1 bytes": after_a_hole,
    "overlaps": with_entry("extra", shape=[1], data_offsets=[0, 1]),
    "is repeated": with_entry("lm_head.weight"),
    "key 'dtype' is repeated": lambda header, body: (header.replace(b'{"dtype"', b'{"dtype":0,"dtype"', 1), body),
    "key 'a' is repeated": with_notes(r'"a":"\"\\","\u0061":""'),
    "only dtype, shape and data_offsets": with_entry("extra", more=1),
    "cannot read the dtype 'U7'": with_entry("extra", dtype="U7"),
    "extra: shape must be a list": with_entry("extra", shape={}),
    r"shape \[False\] at": with_entry("extra", shape=[False]),
    r"at \[0.0, 0\] is not": with_entry("extra", data_offsets=[0.0, 0]),
    r"at \[0, 0, 0\] is not": with_entry("extra", data_offsets=[0, 0, 0]),
    "has 0 bytes, but U8 of shape .* takes 18446744073709551616": with_entry("extra", shape=[1 << 32, 1 << 32]),
    "key '__metadata__' is repeated": with_entry("__metadata__"),
    "shape must be a list; got None": lambda header, body: (header.replace(b'"shape"', rb'"sha\ud800pe"', 1), body),
    "may hold only strings": with_notes('"a":1'),
    "limit of 512 characters": with_entry("x" * 513),
    "is not valid": with_entry("extra", shape=[0, 1 << 40]),
    "limit of 16 MiB": lambda header, body: (header + b" " * limits.LARGEST_HEADER, body),
    "limit of 1,000,000 values": lambda header, body: (b'{"a":[' + b"[]," * 600_000 + b"[]]}", body),
    "limit of 4,096 matrices": with_entry("experts.down_proj", dtype="F8_E4M3", shape=[1 << 20, 0, 1]),
}


@pytest.mark.parametrize("cause", HEADERS)
def test_a_header_that_breaks_the_format_or_a_limit(cause, fixture, tmp_path):
    file = fixture.write(tmp_path) / "model.safetensors"
    join(file, *HEADERS[cause](*split(file)))
    with pytest.raises(CheckpointError, match=cause):
        open_checkpoint(tmp_path)


def test_quotes_and_backslashes_in_a_header_are_not_taken_for_repeated_keys(fixture, tmp_path):
    name = 'a"b\\'
    fixture.tensors[name], fixture.metadata = torch.ones(2), {'\\"': '{"a": "\\\\"}\\'}
    assert_exact(open_checkpoint(fixture.write(tmp_path)).read(name), torch.ones(2))


@pytest.mark.parametrize(
    "notes", ["null", "{}", '{"__metadata__" : "é}"}', json.dumps({"a": "é" * 3000}, ensure_ascii=False)], ids=len
)
@pytest.mark.parametrize(
    "form",
    ['{{"__metadata__":{notes},{entries}}}', '{{ {entries},\n"__metadata__" : {notes} }}'],
    ids=["first", "last"],
)
def test_metadata_of_any_size_may_stand_anywhere(form, notes, fixture, tmp_path):
    header, body = split(file := fixture.write(tmp_path) / "model.safetensors")
    entries = {name: entry for name, entry in json.loads(header).items() if name != "__metadata__"}
    join(file, form.format(notes=notes, entries=json.dumps(entries)[1:-1]).encode(), body)
    table, metadata = read_header(file, Budget(tmp_path))
    assert (table.names, metadata) == (list(entries), json.loads(notes) or {})


@pytest.mark.parametrize(
    ("limit", "count", "cause"),
    [("layout.MOST_KINDS", 2, "kinds of quantized layer"), ("layout.MOST_ATTENTIONS", 2, "attention modules")],
)
def test_a_folder_at_a_limit_opens_and_one_past_it_is_refused(limit, count, cause, tmp_path, monkeypatch):
    tensors = {}
    for layer, rows in enumerate([4, 8]):
        for leaf in "k_proj", "v_proj":
            tensors[f"{layer}.{leaf}.weight"] = torch.ones(rows, 4).to(torch.float8_e4m3fn)
            tensors[f"{layer}.{leaf}.weight_scale"] = torch.ones(rows, 1)
    Fixture({"quantization_config": {"quant_method": "fp8"}}, tensors).write(tmp_path)
    monkeypatch.setattr(f"f8sub.checkpoint.{limit}", count)
    assert len(open_checkpoint(tmp_path).schemes) == 4
    monkeypatch.setattr(f"f8sub.checkpoint.{limit}", count - 1)
    with pytest.raises(CheckpointError, match=f"limit of {count - 1} {cause}"):
        open_checkpoint(tmp_path)


def test_metadata_counts_toward_the_limit_on_tensors(fixture, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MOST_TENSORS", len(fixture.tensors) + 10)
    fixture.metadata = dict.fromkeys("abcdef", "")
    with pytest.raises(CheckpointError, match="tensors and metadata entries"):
        open_checkpoint(fixture.write(tmp_path, shards=2))


@pytest.mark.parametrize(("padding", "cause"), [(0, "100,000 comparisons"), (1000, "limit of 2 MiB")])
def test_too_many_of_torchaos_descriptions(padding, cause, tmp_path):
    fixture = Fixture({"quantization_config": {"quant_method": "torchao"}}, {})
    entries = ({"_type": "Float8Tensor", "_data": {"block_size": [1, size]}} for size in range(1, 3000))
    fixture.metadata = {f"old.{i}.weight": json.dumps(entry) + " " * padding for i, entry in enumerate(entries)}
    for size in range(1, 40):
        fixture.tensors[f"new.{size}._weight_qdata"] = torch.ones(2, size).to(torch.float8_e4m3fn)
        fixture.tensors[f"new.{size}._weight_scale"] = torch.ones(2, 1)
    with pytest.raises(CheckpointError, match=cause):
        open_checkpoint(fixture.write(tmp_path))


def ignoring(*patterns):
    return {"quantization_config": compressed(args("channel"), ignore=["lm_head", *patterns])}


CONFIGS = {
    "num_labels is 100000000": {"num_labels": 10**8},
    "num_experts is 5000": {"text_config": {"num_experts": 5000}},
    "10,000 lists and objects": {"extra": [[]] * 20_000},
    "limit of 30000 characters": ignoring("re:((a{999}){999}){999}"),
    "limit on time": ignoring("re:((.|.)*)*(?!)"),
    "in ignore has both comments and counted repeats": ignoring("re:(?x)[#]((a{999}){999}){999}\n"),
    "ignore are past the limit": ignoring("re:" + "[a-\uffff]" * 40),
    "limit of 256": {
        "quantization_config": {"quant_method": "quark", "layer_quant_config": {f"*{i}": {} for i in range(300)}}
    },
}


@pytest.mark.mostly_slow(quick=3)
@pytest.mark.parametrize("cause", CONFIGS)
def test_a_config_past_a_limit(cause, fixture, tmp_path):
    fixture.config |= CONFIGS[cause]
    with pytest.raises(CheckpointError, match=cause):
        open_checkpoint(fixture.write(tmp_path))


def test_a_regex_that_hangs_pythons_own_matcher_gets_its_answer(fixture, tmp_path):
    fixture.config["quantization_config"]["ignore"] = [r"re:(.*\.?)*lm_head$"]
    fixture.tensors["model.layers.0.block_sparse_moe.router.gate.weight"] = torch.ones(2, 2)
    assert set(open_checkpoint(fixture.write(tmp_path)).schemes) == set(fixture.weights)


def test_a_mutated_header_reads_as_safetensors_reads_it_or_is_refused(fixture, tmp_path):
    file = fixture.write(tmp_path) / "model.safetensors"
    header, body = split(file)

    @settings(max_examples=150)
    @given(mutated(header))
    def check(text):
        join(file, text, body)
        try:
            checkpoint = open_checkpoint(tmp_path)
            read = {name: checkpoint.read(name) for name in checkpoint}
        except CheckpointError:
            return
        theirs = load(file.read_bytes())
        for name, tensor in read.items():
            is_float8 = hasattr(tensor, "qdata")
            expected = theirs[name].float() * theirs[f"{name}_scale"] if is_float8 else theirs[name]
            assert_exact(tensor.dequantize(torch.float32) if is_float8 else tensor, expected)

    check()


def test_a_mutated_config_gives_the_same_weights_or_is_refused(fixture, tmp_path):
    fixture.config = {key: fixture.config[key] for key in ("model_type", "dtype", "quantization_config")}
    file = fixture.write(tmp_path) / "config.json"

    @settings(max_examples=150)
    @given(mutated(file.read_bytes()))
    def check(text):
        file.write_bytes(text)
        try:
            weight = open_checkpoint(tmp_path).read(f"{UP}.weight")
        except CheckpointError:
            return
        assert_exact(weight.dequantize(torch.float32), fixture.weights[UP])

    check()
