"""The config for a dense folder, from the JSON that a user gives vLLM."""

from dataclasses import replace

from torchao.core.config import config_from_dict

from ...checkpoint.documents import JsonObject, shortened
from ...quantization.config import SCHEMES, Config, named_config
from ...quantization.torchao_configs import checked_config

_KEYS = "scheme", "weight_only", "targets", "ignore"


def requested_config(request: JsonObject) -> Config:
    """It is what torchao's `config_to_dict` writes, or else a scheme by its name on f8sub's command line."""
    if "_type" in request.fields:
        return checked_config(request.checked(config_from_dict, request.fields))
    if unknown := request.fields.keys() - {*_KEYS, "quant_method"}:
        request.fail(f"{shortened(min(unknown))} is no setting of f8sub's, which takes {', '.join(_KEYS)}")
    if (scheme := request.get("scheme", str, "row")) not in SCHEMES:
        request.fail(f"scheme must be one of {', '.join(SCHEMES)}; got {shortened(scheme)}")
    patterns = {role: request.get(role, (list, str), None) for role in ("targets", "ignore")}
    return request.checked(replace, named_config(scheme, request.get("weight_only", bool, False)), **patterns)
