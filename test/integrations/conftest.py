import pytest


@pytest.fixture
def register(monkeypatch):
    """`register_with_transformers`, undone after the test."""
    from transformers import PreTrainedConfig
    from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING as configs

    from f8sub import register_with_transformers

    before = dict(configs)
    monkeypatch.setattr(PreTrainedConfig, "get_config_dict", vars(PreTrainedConfig)["get_config_dict"])
    yield register_with_transformers
    configs.clear()
    configs.update(before)
