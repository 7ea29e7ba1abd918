"""Trains one small transformer in bf16 and in each float8 recipe, from the same weights on the same batches.

The text is Python's language reference, which every installation has, read as bytes. Prints Markdown.
"""

import argparse
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from f8sub.training import TrainingRecipe, convert_

RECIPES = {
    "bf16": None,
    "tensorwise": "tensorwise",
    "rowwise": "rowwise",
    "mxfp8": "mxfp8",
    "tensorwise, stochastic": TrainingRecipe(stochastic_rounding=True),
}
HEAD_SIZE = 32
HELD_OUT = 10  # One window in this many.


class Run(NamedTuple):
    steps: int = 500
    width: int = 256
    depth: int = 2
    batch: int = 32
    length: int = 128
    rate: float = 2e-3
    seed: int = 0
    device: str = "cuda"


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x, distance_penalty):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, -1, HEAD_SIZE)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, distance_penalty).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    """Positions enter as ALiBi's penalty, with which the loss falls smoothly from the first step on."""

    def __init__(self, width, depth, length):
        super().__init__()
        self.embedding, self.blocks = nn.Embedding(256, width), nn.ModuleList(Block(width) for _ in range(depth))
        self.norm, self.lm_head = nn.LayerNorm(width), nn.Linear(width, 256)
        distance, slopes = torch.arange(length)[:, None] - torch.arange(length), 0.5 ** torch.arange(width // HEAD_SIZE)
        self.register_buffer("penalty", (-slopes[None, :, None, None] * distance).masked_fill(distance < 0, -torch.inf))

    def forward(self, windows):
        """The loss of predicting each byte from those before it."""
        with torch.autocast(windows.device.type, torch.bfloat16):
            x = self.embedding(windows[:, :-1])
            for block in self.blocks:
                x = block(x, self.penalty)
            return F.cross_entropy(self.lm_head(self.norm(x)).flatten(0, 1).float(), windows[:, 1:].flatten())


def split_text(length, device):
    """The training text, and the held-out windows. Some topics repeat others, so each paragraph is taken once."""
    paragraphs = dict.fromkeys(paragraph for _, text in sorted(topics.items()) for paragraph in text.split("\n\n"))
    text = torch.frombuffer(bytearray("\n\n".join(paragraphs).encode()), dtype=torch.uint8).to(device, torch.int64)
    windows = text.unfold(0, length + 1, length + 1)
    is_held_out = torch.arange(len(windows), device=device) % HELD_OUT == 0
    return windows[~is_held_out].flatten(), windows[is_held_out]


def train(recipe, run):
    """The mean loss of the last tenth of the steps; the held-out loss, in eval mode; and the seconds taken."""
    start = time.perf_counter()
    torch.manual_seed(run.seed)
    text, held_out = split_text(run.length, run.device)
    model = Transformer(run.width, run.depth, run.length).to(run.device)
    windows = text.unfold(0, run.length + 1, 1)
    batches = torch.randint(len(windows), (run.steps, run.batch)).to(run.device)
    if recipe is not None and len(convert_(model, recipe, min_features=0).converted) != 4 * run.depth:
        raise RuntimeError("Some linears of the blocks were not converted")
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    losses = []
    for step, batch in enumerate(batches):
        optimizer.param_groups[0]["lr"] = run.rate * min(10 * (step + 1) / run.steps, 1 - step / run.steps)
        loss = model(windows[batch])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    with torch.no_grad():
        held_out_loss = model.eval()(held_out[: 16 * run.batch]).item()
    return torch.stack(losses[-max(1, run.steps // 10) :]).mean().item(), held_out_loss, time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in Run._field_defaults.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    run = Run(**vars(parser.parse_args()))
    with ProcessPoolExecutor(len(RECIPES), multiprocessing.get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        results = dict(zip(RECIPES, pool.map(train, RECIPES.values(), [run] * len(RECIPES)), strict=True))
    print(f"{run}\n\n| recipe | training loss | held-out loss | seconds |\n|---|---|---|---|")
    for name, (*losses, seconds) in results.items():
        cells = [f"{loss:.4f} ({loss / dense - 1:+.2%})" for loss, dense in zip(losses, results["bf16"], strict=False)]
        print(f"| {name} | {' | '.join(cells)} | {seconds:.0f} |")


if __name__ == "__main__":
    main()
