"""Inputs that are hard for float8 attention. Each function changes normal q, k and v in place."""

import torch
import torch.nn.functional as F


def normal(queries, keys, head_size=128, heads=1, key_heads=1, batch=1):
    q = torch.randn(batch, heads, queries, head_size)
    return q, *torch.randn(2, batch, key_heads, keys, head_size)


def plain(q, k, v):
    pass


def keys_with_a_common_offset(q, k, v):
    k += 20 * torch.randn(k.shape[-1])


def channels_with_an_offset_in_both(q, k, v):
    q[..., :4] += 30
    k[..., :4] += 30


def outlier_channels_in_keys(q, k, v):
    k[..., :4] *= 10


def outlier_channels_in_both(q, k, v):
    q[..., :2] *= 3
    k[..., :2] *= 3


def channels_large_in_keys_and_small_in_queries(q, k, v):
    q[..., :4] /= 30
    k[..., :4] *= 30


def outlier_channels_in_values(q, k, v):
    v[..., :4] *= 1000


def a_sink_token(q, k, v):
    """Its score is about 18 above the others, and its value is near zero, as in trained models."""
    toward = F.normalize(torch.randn(q.shape[-1]), dim=0)
    q += 8 * toward
    k[..., 0, :] = toward * 18 / 8 * q.shape[-1] ** 0.5
    v += 1
    v[..., 0, :] *= 0.01


def values_of_one_sign(q, k, v):
    v.abs_()


HARD = [
    plain,
    keys_with_a_common_offset,
    channels_with_an_offset_in_both,
    outlier_channels_in_keys,
    outlier_channels_in_both,
    channels_large_in_keys_and_small_in_queries,
    outlier_channels_in_values,
    a_sink_token,
    values_of_one_sign,
]
