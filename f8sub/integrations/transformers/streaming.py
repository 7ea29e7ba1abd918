"""Writing what `quantize_` and `save_pretrained` would, straight from a dense checkpoint and a few rows at a time."""

from pathlib import Path

import torch

from ...checkpoint import folders
from ...checkpoint.documents import CheckpointError, read_json
from ...checkpoint.folders import PathOrId
from ...checkpoint.tensor_files import Pending, Stored, write_json
from ...checkpoint.values import QuantizedWeight, row_pieces
from ...checkpoint.writer import write_folder
from ...core.scheme import stored_shape
from ...quantization import selection
from ...quantization.config import Config
from .expert_loading import dense_experts
from .meta_model import MetaModel, as_stored, refuse_missing
from .module_info import describe


def convert(
    meta_model: MetaModel,
    path: PathOrId,
    config: Config,
    *,
    overwrite: bool,
    max_shard_size: int | str,
    with_code: bool,
) -> selection.Selection:
    """`config` has no static activations. Returns what was quantized."""
    folder, chosen = meta_model.folder, selection.select(meta_model.model, config)
    _, tensors = folder.modules(meta_model.identify)
    refuse_missing(folder.path, meta_model.check_tensors(tensors))
    weights = meta_model.weights_of(chosen.slots, tensors)
    stacks = dense_experts(chosen.slots, tensors, meta_model, config).values()
    names = weights.keys() | {found.stack.slot.name for found in stacks}
    if not names:
        raise CheckpointError(f"{folder.path} has no layer left to quantize")
    stacked = {name for found in stacks for name in found.tensors}
    keeps_names = all(stored.name == f"{name}.weight" for name, stored in weights.items())  # As in `saving`.
    tensors = {n if keeps_names else meta_model.own_name(n): t for n, t in tensors.items() if n not in stacked}

    spec, quantized, experts = config._specs["weight"], {}, {}
    for slot in (slot for slot in chosen.slots if slot.name in weights):
        quantized[slot.name] = QuantizedWeight(tensors.pop(f"{slot.name}.weight"), as_stored(spec, slot), spec.mx_rule)
    for stack, layers, prefix, *_ in stacks:
        for own_names, matrices in zip(
            stack.names(prefix if keeps_names else stack.slot.module_name), layers, strict=True
        ):
            sharing = matrices if spec.strategy == "tensor" else ()  # An expert has one scale for gate and up.
            for name, matrix in zip(own_names, matrices, strict=True):
                quantized[name], experts[name] = QuantizedWeight(matrix, spec, spec.mx_rule, sharing), stack
    specs = {name: config._specs | {"weight": weight.spec} for name, weight in quantized.items()}
    groups = [copied(name, stored) for name, stored in tensors.items()]
    groups += [quantized_tensors(name, weight) for name, weight in quantized.items()]
    patterns = [*folders.COMPANION_FILES, *(folders.CODE_FILES if with_code else ())]

    def add_files(stage: Path) -> None:
        if (file := folder.path / folders.GENERATION_FILE).exists():
            write_json(stage / file.name, read_json(file).fields)  # Without a BOM, which transformers cannot read.

    write_folder(
        path,
        folder.config.fields,
        describe(meta_model.model, specs, {name: stored.shape for name, stored in tensors.items()}, experts),
        sorted(groups, key=lambda group: group[0].name),
        copies=folders.files_matching(folder.path, patterns),
        add_files=add_files,
        overwrite=overwrite,
        max_shard_size=max_shard_size,
    )
    left = {slot.name: "no tensor in the files is just its weight" for slot in chosen.slots if slot.name not in names}
    return chosen._replace(slots=[slot for slot in chosen.slots if slot.name in names], skipped=chosen.skipped | left)


def copied(name: str, stored: Stored) -> list[Pending]:
    return [Pending(name, stored.dtype, stored.shape, lambda: (piece for _, piece in row_pieces(stored)))]


def quantized_tensors(name: str, weight: QuantizedWeight) -> list[Pending]:
    spec, shape = weight.spec, weight.weight.shape
    scale_dtype = torch.float32 if spec.mx_rule is None else torch.uint8
    return [
        Pending(f"{name}.weight", spec.dtype, shape, weight.codes),
        Pending(
            f"{name}.weight_scale", scale_dtype, stored_shape(spec, "weight", shape), lambda: [weight.take_scale()]
        ),
    ]
