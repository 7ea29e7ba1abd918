"""Attention for many queries, with both products in float8. `ops.attention.prefill_reference` defines its rounding."""
