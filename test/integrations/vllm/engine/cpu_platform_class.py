import os
import pickle

from vllm.platforms.cpu import CpuPlatform


def _allow_a_float8_cache():
    """vLLM's C++ needs AVX-512 for one. The attention of cpu_platform.py does not."""
    from vllm.v1.attention.backends import cpu_attn

    cpu_attn._get_attn_isa = lambda *arguments, **options: "vec"
    cpu_attn.CPUAttentionBackend.supports_kv_cache_dtype = staticmethod(lambda dtype: True)


class Platform(CpuPlatform):
    @classmethod
    def check_and_update_config(cls, vllm_config):
        """A test that compiles gets the piecewise compiler of a GPU, with its passes and its cache."""
        from vllm.config import CompilationMode  # This module is itself imported while vllm.config is.

        _allow_a_float8_cache()
        compilation = vllm_config.compilation_config
        is_compiled = compilation.mode == CompilationMode.VLLM_COMPILE
        super().check_and_update_config(vllm_config)
        # Forked ranks need not import vLLM again. Their config still goes through pickle, as a spawned rank's does.
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
        vllm_config.quant_config = pickle.loads(pickle.dumps(vllm_config.quant_config))
        if is_compiled:
            from vllm.compilation.passes import pass_manager

            compilation.mode, compilation.ir_enable_torch_wrap = CompilationMode.VLLM_COMPILE, True
            compilation.compile_sizes = []
            pass_manager.FixFunctionalizationPass = pass_manager.PostCleanupPass  # It names the ops of a GPU.
