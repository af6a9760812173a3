"""Small ports for the tests, written in several styles, with faults that can be switched on."""

import mindspore as ms
import numpy as np

from parity.frameworks.torch_side import TorchAdapter
from parity.harness.checkpoints import seed_weights


def seeded(reference):
    seed_weights(TorchAdapter(reference))
    return reference.eval()


def put(parameter, value):
    value = value.detach().numpy() if hasattr(value, "detach") else value
    assert tuple(parameter.shape) == value.shape, (parameter.name, parameter.shape, value.shape)
    parameter.set_data(ms.Tensor(np.ascontiguousarray(value)))


def copy(cell, module, transpose=False):
    """Load a leaf cell from a leaf module, whatever each calls its weights."""
    tensors = [t for t in module.state_dict().values() if t.is_floating_point()]
    parameters = sorted(cell.get_parameters(), key=lambda p: not p.requires_grad)
    for parameter, tensor in zip(parameters, tensors, strict=False):
        put(parameter, tensor.T if transpose and tensor.ndim == 2 else tensor)
    return cell


def tokens(side="right", lengths=(11, 7, 4), vocabulary=90):
    mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
    ids = np.random.default_rng(1).integers(1, vocabulary, mask.shape)
    return {"input_ids": ids, "attention_mask": mask[:, ::-1].copy() if side == "left" else mask}


def culprits(result):
    return [culprit.path for culprit in result.culprits]


class Faults:
    """Which faults are on in one block: ``"scale" in faults``."""

    def __init__(self, seeded_faults, block):
        self.names = {name for name, blocks in seeded_faults.items() if block in blocks}

    def __contains__(self, name):
        return name in self.names
