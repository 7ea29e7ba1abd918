"""How `folding` joins vLLM's compiler, and how the layers' settings join the key of its cache."""

import hashlib

from torch.fx import Graph
from vllm.compilation.passes.inductor_pass import InductorPass
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.platforms import current_platform

from ...tensor.tracing import source_digest
from .folding import fold_
from .sources import Source

logger = init_logger("vllm.f8sub")


class FoldingPass(InductorPass):
    """vLLM has room for one pass, so this runs the user's own first."""

    def __init__(self, earlier: InductorPass | None) -> None:
        self.earlier, self.digest = earlier, source_digest()

    def __call__(self, graph: Graph) -> None:
        if self.earlier is not None:
            self.earlier(graph)
        if counts := fold_(graph):
            logger.info("f8sub folded %s into its linears", ", ".join(f"{n} {kind}" for kind, n in counts.items()))

    def uuid(self) -> str:
        return self.digest.hex() + ("" if self.earlier is None else self.earlier.uuid())


def compile_with(config: VllmConfig, source: Source) -> None:
    """A compiled graph holds each layer's recipe, and vLLM's key would not change if a folder's files did."""
    passes, key = config.compilation_config.inductor_compile_config, current_platform.pass_key
    if not isinstance(passes.get(key), FoldingPass):
        passes[key] = FoldingPass(passes.get(key))
    settings = repr((source.name, source.specs, source.mm_config)).encode()
    passes[key].digest = hashlib.sha256(passes[key].digest + settings).digest()
