"""What the cache alone costs a real model. Run with -s to see the figure in docs/reference/accuracy.md."""

import pytest
import torch
import transformers
from models import located
from support import linear_through_float32, mean_kl

from f8sub import Float8KVCache
from f8sub.cli import comparison


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.once
def test_smollm2(monkeypatch, device, without_gradients):
    monkeypatch.setattr(torch.nn.Linear, "forward", linear_through_float32)
    name = located("HuggingFaceTB/SmolLM2-135M-Instruct")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(device)
    ids = transformers.AutoTokenizer.from_pretrained(name)(comparison.evaluation_text(), return_tensors="pt").input_ids
    parts = ids[:, :1024].to(device).split([512, 504, *[1] * 8], 1)
    out, expected = (
        torch.cat([model(part, past_key_values=cache).logits for part in parts], 1)
        for cache in (Float8KVCache(model.config), transformers.DynamicCache())
    )
    print(f"\nSmolLM2 with the cache alone, KL: {(kl := mean_kl(out, expected)):.4f}")
    assert 0 < kl <= 0.008
