"""A correct bundled port on other weights and other inputs."""

import copy

import numpy as np
import torch

_IGNORED = -100


def reseeded(subject, seed):
    """Seed 0 is the declared case. Another shuffles each weight, which keeps its distribution."""
    if not seed:
        return subject.build()
    rng = np.random.default_rng(seed)
    reference, inputs, _ = subject.prepared
    reference = copy.deepcopy(reference)
    with torch.no_grad():
        for weight in reference.parameters():
            order = torch.from_numpy(rng.permutation(weight.numel()))
            weight.copy_(weight.flatten()[order].view_as(weight))
    inputs = _shortened(inputs, int(rng.integers(5)))
    config = subject.declared.config
    inputs = {name: _redrawn(name, values, config, rng) for name, values in inputs.items()}
    return reference, subject.port_for(reference), inputs


def _shortened(inputs, by):
    """Every sample loses real tokens, from the end that has no padding."""
    if (mask := inputs.get("attention_mask")) is None:
        return inputs
    kept = slice(by, None) if mask[:, 0].all() else slice(mask.shape[1] - by)
    return {name: x[:, kept].copy() if x.shape == mask.shape else x for name, x in inputs.items()}


def _redrawn(name, values, config, rng):
    if name.endswith("mask"):
        return values
    if values.dtype.kind == "f":
        return rng.standard_normal(values.shape).astype(values.dtype)
    count = config.num_labels if values.ndim == 1 else config.vocab_size
    return np.where(values == _IGNORED, _IGNORED, rng.integers(0, count, values.shape))
