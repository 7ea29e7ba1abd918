"""`--quantization f8sub`. vLLM reaches `config` through the entry point in _f8sub_vllm.py.

`sources`, `incoming` and `folding` do not import vLLM.
"""
