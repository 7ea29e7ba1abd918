"""Runs under vLLM's Python. It runs the job that its argument names, or forks for each that a line of input names."""

import gc
import json
import os
import pickle
import signal
import sys
import traceback
from pathlib import Path

import torch
import vllm.model_executor.model_loader
import vllm.v1.worker.gpu_worker
from safetensors.torch import load_file
from vllm import LLM, ModelRegistry, SamplingParams
from vllm.lora.request import LoRARequest

from f8sub.integrations.vllm import config, experts, linear, parameters  # noqa: F401
from f8sub.integrations.vllm.routed import weight_of

SECONDS = 400
SMALL = {"max_model_len": 64, "max_num_seqs": 2, "max_num_batched_tokens": 64, "enable_prefix_caching": False}
SMALL |= {"kv_cache_memory_bytes": 1 << 24}


def held_by(model):
    """Each float8 weight's values and the addresses of its parts, and each attention's cache scales."""
    weights, cache_scales = {}, {}

    def add(name, module, prefix, recipe):
        weights[name] = weight_of(*(getattr(module, prefix + part) for part in parameters.PARTS), recipe)

    for name, module in model.named_modules():
        method, name = vars(module).get("quant_method"), name.removesuffix(".base_layer")
        if isinstance(method, linear.Float8LinearMethod):
            add(module.prefix if "experts._" in name else name, module, "", method.recipe)
        elif isinstance(method, experts.Float8ExpertsMethod):
            for prefix, recipe in zip(method.shards, method.recipes, strict=True):
                add(f"{name.removesuffix('.routed_experts')}.{prefix}", module, prefix, recipe)
        elif hasattr(module, "_k_scale_float"):
            cache_scales[name] = module._k_scale_float, module._v_scale_float
    return {
        "weights": {name: weight.dequantize(torch.float32).cpu().numpy() for name, weight in weights.items()},
        "blocks": {name: (weight.block_size, weight.block_offset) for name, weight in weights.items()},
        "addresses": {name: (weight.qdata.data_ptr(), weight.scale.data_ptr()) for name, weight in weights.items()},
        "cache_scales": cache_scales,
    }


def answer(llm, prompts, adapter):
    """For each prompt and its two new tokens: the ids, and the log-probability of each but the first."""
    result = {"ranks": llm.apply_model(held_by), "ids": [], "logprobs": []}
    settings = SamplingParams(max_tokens=2, ignore_eos=True, temperature=0, prompt_logprobs=0, logprobs=0)
    lora = adapter and LoRARequest("adapter", 1, adapter)
    for prompt in prompts:
        (out,) = llm.generate({"prompt_token_ids": prompt}, settings, lora_request=lora, use_tqdm=False)
        ids, choices = [*prompt, *out.outputs[0].token_ids], [*out.prompt_logprobs[1:], *out.outputs[0].logprobs]
        result["ids"].append(ids)
        result["logprobs"].append([choice[token].logprob for token, choice in zip(ids[1:], choices, strict=True)])
    return result


def run(folder, prompts, options, adapter=None, reloads=()):
    """The first answer is the started engine's, and each of the others follows a reload."""
    defaults = {"quantization": "f8sub", "skip_tokenizer_init": True, "dtype": "float32", **SMALL}
    if torch.cuda.is_available():
        defaults["gpu_memory_utilization"] = 0.02  # vLLM refuses to start unless this share is free.
    else:
        defaults |= {"enforce_eager": True, "compilation_config": {"custom_ops": ["none"]}}
        torch._dynamo.config.disable = options.get("enforce_eager", True)  # vLLM compiles some helpers regardless.
    # vLLM would start another Python to look at a class that it knows only by name.
    for name in json.loads(Path(folder, "config.json").read_text())["architectures"]:
        ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
    llm = LLM(folder, **defaults | options)
    answers = [answer(llm, prompts, adapter)]
    for path in reloads:
        given = {"weights_iterator": iter(load_file(path).items())} if Path(path).is_file() else {"weights_path": path}
        llm.collective_rpc("reload_weights", kwargs=given)
        answers.append(answer(llm, prompts, adapter))
    return answers


def run_in_child(folder):
    os.setsid()
    signal.alarm(SECONDS)
    with (folder / "log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    try:
        (folder / "answers").write_bytes(pickle.dumps(run(**pickle.loads((folder / "job").read_bytes()))))
    except BaseException:
        traceback.print_exc()
    sys.stdout.flush()
    sys.stderr.flush()
    os.killpg(0, signal.SIGKILL)  # The other ranks end too.


if __name__ == "__main__":
    gc.freeze()  # vLLM collects several times as it starts.
    if len(sys.argv) > 1:
        run_in_child(Path(sys.argv[1]))
    for line in sys.stdin:
        if (child := os.fork()) == 0:
            run_in_child(Path(line.strip()))
        os.waitpid(child, 0)
        print(f"done {vllm.__version__}", flush=True)
