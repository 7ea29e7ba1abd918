"""vLLM's `QuantizationConfig`, which gives each layer its method. vLLM pickles it for its workers."""

import re
from pathlib import Path

import torch
from torch import nn
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, ReplicatedLinear, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig, QuantizeMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.models.utils import WeightsMapper

from ...checkpoint import folders
from ...checkpoint.documents import JsonObject, parse_json, read_json
from ...checkpoint.tensor_files import STEM, file_names
from ...models.tables import JOINED_WEIGHTS
from ...quantization.config import Config, named_config
from . import attention
from .compiling import compile_with
from .experts import DOWN, GATE_UP, Float8ExpertsMethod
from .linear import Float8LinearMethod
from .request import requested_config
from .sources import BareConfig, DenseFolder, Float8Folder, Layer, Source, linear_kind
from .warm_up import WarmUp

NAME = "f8sub"
_BY_ROW = named_config("row", weight_only=False)
_JOINED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), **JOINED_WEIGHTS}  # Not every model of vLLM's declares these.
_ABSORBED = "kv_b_proj"  # Latent attention reads this weight by multiplying it with an identity matrix.


class VllmQuantization(QuantizationConfig):
    """`config` is for a dense folder, and None for a float8 one."""

    def __init__(self, config: Config | None = _BY_ROW) -> None:
        super().__init__()
        self._folder: DenseFolder | Float8Folder | BareConfig | None = None if config is None else DenseFolder(config)
        self._mappers: list[WeightsMapper] = []
        self._revision: str | None = None
        self._model, self._is_checked = "", False
        self._warm_up = WarmUp()

    @classmethod
    def from_config(cls, config: dict[str, object]) -> "VllmQuantization":
        """`config` is a folder's quantization_config. One of the user's own names f8sub, or has only a scheme."""
        is_request = config.get("quant_method") == NAME or ("scheme" in config and not config.get("quant_method"))
        return cls(requested_config(JsonObject(config, "quantization_config")) if is_request else None)

    @classmethod
    def from_config_dict_json(cls, text: str) -> "VllmQuantization":
        return cls(requested_config(parse_json(text.encode(), "quantization_config_dict_json")))

    @classmethod
    def from_config_file(cls, file: str) -> "VllmQuantization":
        return cls(requested_config(read_json(Path(file).expanduser())))

    def get_name(self) -> str:
        return NAME

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    def maybe_update_config(self, model_name: str, hf_config: object = None, revision: str | None = None) -> None:
        if envs.VLLM_BATCH_INVARIANT:
            raise ValueError("f8sub picks its kernels by the number of tokens; unset VLLM_BATCH_INVARIANT to use it")
        if getattr(self, "online_quantization_config", None) is not None:
            raise ValueError(
                "--quantization-config chooses vLLM's own kernels. To choose f8sub's scheme, pass for example "
                """--hf-overrides '{"quantization_config": {"quant_method": "f8sub", "scheme": "block"}}'"""
            )
        self._model, self._revision = model_name, revision

    def apply_vllm_mapper(self, hf_to_vllm_mapper: WeightsMapper) -> None:
        self._mappers.append(hf_to_vllm_mapper)

    def get_cache_scale_mapper(self) -> WeightsMapper:
        """vLLM asks for this as it begins to load."""
        self._check_all_taken()
        rules: dict[re.Pattern[str], str | None] = {}
        if isinstance(folder := self._folder, Float8Folder):
            rules |= {re.compile(rf"\b{re.escape(end)}$"): None for end in folder.stack_scales}
            rules |= attention.RENAMED_SCALES if folder.attention else {}
        return WeightsMapper(orig_to_new_regex=rules) | QuantizationConfig.get_cache_scale_mapper()

    def get_quant_method(self, layer: nn.Module, prefix: str) -> QuantizeMethodBase | None:
        if isinstance(layer, LinearBase):
            kind = linear_kind(prefix, isinstance(layer, ReplicatedLinear))
            return self._linear(prefix, kind) or UnquantizedLinearMethod()
        if isinstance(layer, ParallelLMHead):
            return self._linear(prefix, "head")
        if isinstance(layer, RoutedExperts):
            return self._experts(layer, prefix)
        if isinstance(layer, Attention | MLAAttention):
            return self._attention(layer, prefix)
        return None

    def _linear(self, name: str, kind: str) -> Float8LinearMethod | None:
        owner, dot, leaf = name.rpartition(".")
        parts = [owner + dot + part for part in (_JOINED | self.packed_modules_mapping).get(leaf, [leaf])]
        if (source := self._source(Layer(name, parts, kind))) is None:
            return None
        if leaf == _ABSORBED and "input" in source.specs and not source.specs["input"].dynamic:
            source = source._replace(specs={"weight": source.specs["weight"]})  # A static scale would round the ones.
        return Float8LinearMethod(source, _is_dummy(), self._check_all_taken, self._warm_up)

    def _experts(self, layer: RoutedExperts, name: str) -> Float8ExpertsMethod | None:
        folder, moe = self._opened(), layer.moe_config
        gate_up = [layer.ckpt_gate_proj_name, *([layer.ckpt_up_proj_name] if moe.is_act_and_mul else [])]
        spellings = {
            GATE_UP: [gate_up, ["gate_up_proj"], ["gate_proj", "up_proj"][-len(gate_up) :]],
            DOWN: [[layer.ckpt_down_proj_name], ["down_proj"]],
        }
        sources = {}
        for prefix, options in spellings.items():
            held = [
                leaves for leaves in options if isinstance(folder, Float8Folder) and folder.has(f"{name}.0.{leaves[0]}")
            ]
            count = 1 if isinstance(folder, DenseFolder) else moe.num_logical_experts
            parts = [f"{name}.{expert}.{leaf}" for expert in range(count) for leaf in [*held, *options][0]]
            sources[prefix] = self._source(Layer(name, parts, "experts"))
        if not (found := {prefix: source for prefix, source in sources.items() if source is not None}):
            return None
        if len(found) < len(sources):
            next(iter(found.values())).refuse("has both dense and float8 projections, and vLLM runs them as one")
        if (lora := get_current_vllm_config().lora_config) and name.rpartition(".")[2] in (
            lora.target_modules or ["experts"]
        ):
            raise ValueError(
                "vLLM adds LoRA to experts only inside its own kernels. Name the other layers, as in "
                "--lora-target-modules qkv_proj o_proj"
            )
        return Float8ExpertsMethod(moe, found, _is_dummy(), self._check_all_taken, self._warm_up)

    def _attention(self, layer: nn.Module, name: str) -> attention.CacheScalesMethod | None:
        folder = self._opened()
        if not isinstance(folder, Float8Folder) or not folder.attention:
            return None
        if str(layer.kv_cache_dtype).startswith("fp8") and (module := folder.attention_around(name)):
            attention.check_scales(name, module)
        return attention.CacheScalesMethod(self)

    def _source(self, layer: Layer) -> Source | None:
        if source := self._opened().source(layer):
            compile_with(get_current_vllm_config(), source)
        return source

    def _opened(self) -> DenseFolder | Float8Folder | BareConfig:
        """Each worker opens the folder for itself, once the model's class has told its names."""
        if self._folder is None:
            self._folder = _open(self._model, self._revision)
        while self._mappers:
            mapper = self._mappers.pop(0)
            self._folder.rename(lambda name, mapper=mapper: next(iter(mapper.apply_list([name])), None))  # type: ignore[misc]
        return self._folder

    def _check_all_taken(self) -> None:
        if isinstance(self._folder, Float8Folder) and not self._is_checked:
            self._folder.check_all_taken()
            self._is_checked = True


def _is_dummy() -> bool:
    return get_current_vllm_config().load_config.load_format == "dummy"


def _open(model: str, revision: str | None) -> Float8Folder | BareConfig:
    server = get_current_vllm_config()
    if revision is None and model == server.model_config.model:  # Any other is a draft model.
        revision = server.model_config.revision
    access = folders.Access(token=server.model_config.hf_token, cache_dir=server.load_config.download_dir)
    if not _is_dummy():
        return Float8Folder(folders.locate(model, revision, access=access))
    configs = [folders.CONFIG_FILE, folders.MODELOPT_FILE]
    path = folders.download(model, revision, configs, access) if folders.is_hub_name(model) else Path(model)
    has_weights = (path / file_names(STEM)[0]).exists() or any(path.glob(f"{STEM}-*.safetensors"))
    return Float8Folder(path) if has_weights else BareConfig(path)
