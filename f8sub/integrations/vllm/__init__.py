"""`--quantization f8sub`. vLLM reaches `config` through the entry point in _f8sub_vllm.py.

`sources` says what each layer is, `incoming` decodes what vLLM loads, and `shard` cuts it for a rank. `linear`,
`experts` and `attention` are vLLM's methods for its layers, and `folding` is the compile pass.
"""
