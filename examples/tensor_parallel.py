"""One float8 MLP, made tensor-parallel in two ways and compared with the same MLP in a single process.

    torchrun --nnodes=1 --nproc-per-node=2 --master-addr=127.0.0.1 examples/tensor_parallel.py

It uses a GPU for each rank if there are enough, and otherwise the CPU.
"""

import copy
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from f8sub import Float8DynamicConfig, PerBlock, quantize_
from f8sub.parallel import all_gather_matmul, matmul_reduce_scatter, shard

CONFIG = Float8DynamicConfig(PerBlock([128, 128]))


def with_dtensor(dense: nn.Sequential, x: torch.Tensor, mesh: DeviceMesh) -> torch.Tensor:
    """Every rank has all tokens. `quantize_` could just as well come first."""
    model = parallelize_module(copy.deepcopy(dense), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    quantize_(model, CONFIG)
    return model(x)


def with_local_shards(quantized: nn.Sequential, own_tokens: torch.Tensor) -> torch.Tensor:
    """Sequence parallelism: every rank has its own tokens before and after, and they travel as float8."""
    up, activation, down = quantized
    place = dist.get_rank(), dist.get_world_size()
    hidden, _ = all_gather_matmul(own_tokens, shard(up.weight, 0, *place), shard(up.bias, 0, *place))
    return matmul_reduce_scatter(activation(hidden), shard(down.weight, 1, *place), down.bias)


@torch.no_grad()
def main() -> None:
    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if has_gpus else torch.device("cpu")
    if has_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if has_gpus else "gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()
    mesh = init_device_mesh(device.type, (world_size,))

    torch.manual_seed(0)
    hidden = 320 * world_size  # Two and a half blocks for each rank.
    dense = nn.Sequential(nn.Linear(256, hidden), nn.GELU(), nn.Linear(hidden, 256)).to(device, torch.bfloat16)
    x = torch.randn(16 * world_size, 256).to(device, torch.bfloat16)
    single = copy.deepcopy(dense)
    quantize_(single, CONFIG)
    expected = single(x).float()

    own_tokens, own_expected = (shard(tensor, 0, rank, world_size) for tensor in (x, expected))
    for name, out, wanted in [
        ("parallelize_module", with_dtensor(dense, x, mesh), expected),
        ("f8sub.parallel", with_local_shards(single, own_tokens), own_expected),
    ]:
        difference = ((out - wanted).norm() / wanted.norm()).item()
        if rank == 0:
            print(f"{name} on {world_size} ranks ({device.type}): {difference:.1%} from a single process")
    dist.barrier()  # Lets gloo's threads finish first; the process can abort if Python exits under them.
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
