"""Small messages between ranks, so that a mistake on one is an error on all, and never a hang."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist


def gather_stacked(tensor: torch.Tensor, group: "dist.ProcessGroup") -> torch.Tensor:
    """Return every rank's tensor, along a new first dimension."""
    stacked = tensor.new_empty(group.size(), *tensor.shape)
    if tensor.numel():
        dist.all_gather(list(stacked), tensor.contiguous(), group)
    return stacked


def gather_plain(value: Any, group: "dist.ProcessGroup", near: torch.device) -> list[Any]:
    """Every rank's value, as JSON. Unlike all_gather_object, it unpickles nothing and stays on the caller's GPU."""
    device = _message_device(group, near)
    text = json.dumps(value).encode()
    longest = int(gather_stacked(torch.tensor([len(text)], device=device), group).max())
    return [json.loads(message) for message in _gather_bytes(text.ljust(longest), group, device)]


@contextmanager
def agreeing(group: "dist.ProcessGroup", near: torch.device, action: str) -> Iterator[dict[str, object]]:
    """Raise one ValueError on every rank if the block fails on any, or if they put different facts into the dict.

    The block must not communicate.
    """
    facts: dict[str, object] = {"which operation to run": action}
    raised = None
    try:
        yield facts
    except Exception as error:
        raised = error
    if near.type == "cuda" and torch.cuda.is_current_stream_capturing():  # No reply can be read; warm-up has checked.
        if raised is not None:
            raise raised
        return
    own_refusal = None if raised is None else f"Cannot {action}: {str(raised) or repr(raised)}"
    if refusal := common_refusal(group, near, action, own_refusal, facts):
        raise ValueError(refusal) from raised


def common_refusal(
    group: "dist.ProcessGroup", near: torch.device, action: str, refusal: str | None, facts: dict[str, object]
) -> str | None:
    """All ranks get one answer: the first rank's refusal, or else a fact that differs, or else None.

    When all is well, this costs one all-gather of 16 bytes.
    """
    stated = {name: str(fact) for name, fact in facts.items()}
    digest = hashlib.blake2b(repr((refusal, sorted(stated.items()))).encode(), digest_size=16).digest()
    if len(set(_gather_bytes(digest, group, _message_device(group, near)))) == 1:
        return refusal
    refusals, stated_by_rank = zip(*gather_plain((refusal, stated), group, near), strict=True)
    if not any(refusals):
        return f"Cannot {action}: {_disagreement(stated_by_rank, dist.get_process_group_ranks(group))}"
    rank, first = next((rank, refusal) for rank, refusal in enumerate(refusals) if refusal)
    is_passed_on = " (on rank " in first  # From another group, where it was given its rank.
    return first if is_passed_on else f"{first} (on rank {dist.get_global_rank(group, rank)})"


def _disagreement(stated: tuple[dict[str, str], ...], global_ranks: list[int]) -> str:
    name, rank = next(
        (name, rank)
        for name in {name: None for facts in stated for name in facts}
        for rank, facts in enumerate(stated)
        if facts.get(name) != stated[0].get(name)
    )
    return (
        f"the ranks disagree on {name}, which must be the same on all. Rank {global_ranks[0]} has "
        f"{stated[0].get(name)}, and rank {global_ranks[rank]} has {stated[rank].get(name)}"
    )


def _gather_bytes(message: bytes, group: "dist.ProcessGroup", device: torch.device) -> list[bytes]:
    sent = torch.frombuffer(bytearray(message), dtype=torch.uint8).to(device)
    return [bytes(received) for received in gather_stacked(sent, group).tolist()]


def device_types(group: "dist.ProcessGroup") -> list[str]:
    """Return the devices whose tensors the group can send."""
    return [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]


def _message_device(group: "dist.ProcessGroup", near: torch.device) -> torch.device:
    """Messages use the CPU where the group allows it, since a reply read from a GPU waits for its queued work."""
    types = device_types(group)
    if "cpu" in types:
        return torch.device("cpu")
    return near if near.type in types else torch.device(types[0])
