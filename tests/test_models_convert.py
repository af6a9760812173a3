"""Checkpoints of the bundled families convert as ``from_pretrained`` reads them."""

import copy

import mindspore as ms
import numpy as np
import pytest
import torch

import parity
from parity.cli import main
from parity_models import t5


def saved_with_its_own_head(declared, folder):
    model = declared.reference(copy.deepcopy(declared.config))
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    model.save_pretrained(folder)
    return model


def test_a_head_that_only_the_checkpoint_unties_goes_there_and_back(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = saved_with_its_own_head(t5.FLAN, "hf")
    parity.convert("hf", "a.ckpt", save_mapping="rules.toml")
    parity.convert("hf", "b.ckpt", mapping="rules.toml", port="t5")
    for file in ("a.ckpt", "b.ckpt"):
        head = ms.load_checkpoint(file)["head.weight"].asnumpy()
        assert np.array_equal(head, model.lm_head.weight.detach())
    assert main(["weights", "hf", "a.ckpt", "--port", "t5"]) == 0
    parity.convert("a.ckpt", "back")
    returned = t5.FLAN.reference.from_pretrained("back").state_dict()
    assert all(weight.equal(returned[name]) for name, weight in model.state_dict().items())


def test_a_port_that_ties_such_a_head_is_refused(tmp_path):
    saved_with_its_own_head(t5.PORT, tmp_path / "hf")
    with pytest.raises(parity.CheckpointError, match="holds different values"):
        parity.convert(tmp_path / "hf", tmp_path / "a.ckpt")
