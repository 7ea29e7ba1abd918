"""vLLM's compiler, dummy loading, reloading, LoRA and server."""

import json
import math
import os
import signal
import socket
import subprocess
import time
import urllib.request

import peft
import pytest
import torch
from checkpoint.test_stacks import LAYOUTS, stacked
from models import smollm2_folder
from served import CONFIGS, PROMPTS, assert_same_logprobs, assert_same_weights, errors, mixed, saved, small

from f8sub import load_pretrained, quantize_

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:f8sub can load")]


def test_compiled_layers_are_folded_and_cached_by_their_scheme(vllm, tmp_path):
    folder = tmp_path / "model"
    for scheme, is_cached in ("rows", False), ("rows", True), ("blocks", False), ("mx", False):
        saved(mixed(), folder, CONFIGS[scheme])
        assert_same_logprobs(vllm(folder, PROMPTS, enforce_eager=False), load_pretrained(folder))
        assert ("Directly load" in vllm.log) == is_cached
        if (scheme, is_cached) == ("rows", False):
            assert "f8sub folded 2 residual adds, 2 norms, 1 activations" in vllm.log
            assert "f8sub folded 1 residual adds" in vllm.log  # The last layer's, before its experts.


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", CONFIGS)
def test_under_cuda_graphs(vllm, scheme, tmp_path):
    dense = mixed().bfloat16()
    quantized = saved(load_pretrained(saved(dense, tmp_path / "dense")), tmp_path / "float8", CONFIGS[scheme])
    answer, model = vllm(quantized, PROMPTS, dtype="bfloat16"), load_pretrained(quantized, device="cuda")
    assert_same_weights(answer, model)
    assert "Graph capturing finished" in vllm.log
    # bfloat16's roundings move activations to other codes, so the two differ by about what float8 itself costs.
    from_ours, from_dense = errors(answer, model).mean(), errors(answer, dense).mean()
    print(f"\n{scheme}: log-probabilities are {from_ours:.4f} from f8sub's own, and {from_dense:.4f} from bf16's")
    assert from_ours < 1.5 * from_dense < 0.1


@pytest.mark.parametrize("scheme", ["static", "blocks"])
def test_dummy_loading_needs_only_the_config(vllm, scheme, tmp_path):
    folder = saved(mixed(), tmp_path, CONFIGS[scheme])
    expected = vllm(folder)["ranks"][0]["blocks"]
    (folder / "model.safetensors").unlink()
    answer = vllm(folder, PROMPTS[:1], load_format="dummy")
    assert answer["ranks"][0]["blocks"] == expected and all(map(math.isfinite, answer["logprobs"][0]))


@pytest.mark.parametrize("scheme", ["static", "dense"])
def test_reloading_writes_new_weights_in_place(vllm, scheme, tmp_path):
    """The engine starts with dummy weights, and gets new ones from a folder and then from an iterator."""
    models = [mixed() for _ in range(3)]
    first, second, third = (saved(model, tmp_path / str(i), CONFIGS.get(scheme)) for i, model in enumerate(models))
    options = {"load_format": "dummy", "reloads": [third / "model.safetensors"]}
    runs = [(vllm(first, PROMPTS, reloads=[second]), models[1]), (vllm(first, PROMPTS, **options), models[2])]
    for (before, after), model in runs:
        if scheme == "dense":
            quantize_(model, CONFIGS["rows"])
        assert_same_weights(after, model)
        assert_same_logprobs(after, model)
        assert after["ranks"][0]["addresses"] == before["ranks"][0]["addresses"]


def test_a_reload_of_another_scheme_is_refused(vllm, tmp_path):
    first, second = (saved(small(), tmp_path / name, CONFIGS[name]) for name in ("rows", "blocks"))
    assert "was given a weight_scale of" in vllm.refusal(first, reloads=[second])


def test_a_reload_of_stacked_experts_is_refused(vllm, tmp_path):
    folder = stacked(*LAYOUTS["transformers' blocks"]).write(tmp_path)
    assert "cannot be reloaded" in vllm.refusal(folder, reloads=[folder])


def test_vllms_own_online_config_is_refused(vllm, tmp_path):
    """The oldest vLLM refuses it itself."""
    vllm.refusal(saved(small(), tmp_path), quantization_config={"linear": "fp8_per_block"})
    assert "chooses vLLM's own kernels" in vllm.log or "quantization_config is only supported" in vllm.log


def test_lora(vllm, tmp_path):
    folder = saved(small().bfloat16(), tmp_path / "model", CONFIGS["weight-only"])
    lora = peft.LoraConfig(
        r=8, lora_alpha=32, target_modules=["q_proj", "v_proj", "down_proj"], init_lora_weights=False
    )
    model = peft.get_peft_model(load_pretrained(folder, dtype=torch.float32), lora)
    model.save_pretrained(tmp_path / "adapter")
    answer = vllm(folder, PROMPTS[:2], adapter=tmp_path / "adapter", enable_lora=True, dtype="bfloat16")
    with model.disable_adapter():
        without_adapter = errors(answer, model).mean()
    assert errors(answer, model).mean() < without_adapter / 10


def test_lora_on_experts_is_refused(vllm, tmp_path):
    folder, options = saved(mixed(), tmp_path), {"enable_lora": True, "dtype": "bfloat16"}
    assert "--lora-target-modules qkv_proj o_proj" in vllm.refusal(folder, **options)
    assert vllm(folder, PROMPTS[:1], lora_target_modules=["qkv_proj", "o_proj"], **options)["logprobs"]


def ask(url, question=None):
    request = urllib.request.Request(
        url, question and json.dumps(question).encode(), {"Content-Type": "application/json"}
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=200) as response:
        return response.read()


@pytest.mark.hub
def test_vllm_serve_answers_a_chat(vllm, tmp_path):
    folder = smollm2_folder()
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    flags = (
        f"--quantization f8sub --host 127.0.0.1 --port {port} --served-model-name smol --enforce-eager --dtype float32"
    )
    flags += " --max-model-len 64 --max-num-seqs 1 --max-num-batched-tokens 64 --kv-cache-memory-bytes 67108864"
    command = [
        vllm.python,
        "-m",
        "vllm.entrypoints.cli.main",
        "serve",
        folder,
        *flags.split(),
        '-cc={"custom_ops":["none"]}',
    ]
    environment = vllm.environment | {"HF_HUB_OFFLINE": "1", "TORCHDYNAMO_DISABLE": "1"}
    log, deadline = tmp_path / "log", time.monotonic() + 400
    with log.open("w") as file:
        server = subprocess.Popen(command, env=environment, stdout=file, stderr=file, start_new_session=True)
    try:
        while "Application startup complete" not in log.read_text():
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()[-6000:]
            time.sleep(0.5)
        chat = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "temperature": 0}
        reply = json.loads(
            ask(f"http://127.0.0.1:{port}/v1/chat/completions", chat | {"model": "smol", "max_tokens": 8})
        )
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()
    assert "Paris" in reply["choices"][0]["message"]["content"] and "quantization=f8sub" in log.read_text()
