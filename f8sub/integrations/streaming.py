"""Writing what `quantize_` and `save_pretrained` would, straight from a dense checkpoint and a few rows at a time."""

from pathlib import Path

import torch

from .. import selection
from ..checkpoint import folders
from ..checkpoint.documents import CheckpointError, read_json
from ..checkpoint.folders import PathOrId
from ..checkpoint.tensor_files import Pending, Stored, write_json
from ..checkpoint.values import QuantizedWeight, row_pieces
from ..checkpoint.writer import write_folder
from ..config import Config
from ..scheme import Float8Spec, stored_shape
from .blueprint import Blueprint, as_stored
from .describing import describe


def convert(
    blueprint: Blueprint, path: PathOrId, config: Config, *, overwrite: bool, max_shard_size: int | str, with_code: bool
) -> selection.Selection:
    """`config` has no static activations. Returns what was quantized."""
    folder, chosen = blueprint.folder, selection.select(blueprint.model, config)
    _, tensors = folder.modules(blueprint.identify)
    blueprint.check_tensors(tensors)
    weights = blueprint.weights_of(chosen.slots, tensors)
    slots = [slot for slot in chosen.slots if slot.name in weights]
    if not slots:
        raise CheckpointError(f"{folder.path} has no layer left to quantize")
    if any(stored.name != f"{name}.weight" for name, stored in weights.items()):  # See `saving._dense_tensors`.
        tensors = {blueprint.own_name(name): stored for name, stored in tensors.items()}
    specs = {slot.name: config._specs | {"weight": as_stored(config._specs["weight"], slot)} for slot in slots}
    weight_specs = {f"{name}.weight": layer["weight"] for name, layer in specs.items()}
    dense_shapes = {name: stored.shape for name, stored in tensors.items() if name not in weight_specs}
    patterns = [*folders.COMPANION_FILES, *(folders.CODE_FILES if with_code else ())]

    def add_files(stage: Path) -> None:
        if (file := folder.path / folders.GENERATION_FILE).exists():
            write_json(stage / file.name, read_json(file).fields)  # Without a BOM, which transformers cannot read.

    write_folder(
        path,
        folder.config.fields,
        describe(blueprint.model, specs, dense_shapes),
        [_streamed(name, tensors[name], weight_specs.get(name)) for name in sorted(tensors)],
        copies=folders.files_matching(folder.path, patterns),
        add_files=add_files,
        overwrite=overwrite,
        max_shard_size=max_shard_size,
    )
    left = {slot.name: "no tensor in the files is just its weight" for slot in chosen.slots if slot.name not in weights}
    return chosen._replace(slots=slots, skipped=chosen.skipped | left)


def _streamed(name: str, stored: Stored, spec: Float8Spec | None) -> list[Pending]:
    if spec is None:
        return [Pending(name, stored.dtype, stored.shape, lambda: (piece for _, piece in row_pieces(stored)))]
    weight, scale_shape = QuantizedWeight(stored, spec), stored_shape(spec, "weight", stored.shape)
    return [
        Pending(name, spec.dtype, stored.shape, weight.codes),
        Pending(f"{name}_scale", torch.float32, scale_shape, lambda: [weight.take_scale()]),
    ]
