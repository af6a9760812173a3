"""Habits of public ports that once tripped the engine, each on a small model of its own."""

from dataclasses import dataclass

import mindspore as ms
import numpy as np
import pytest
import torch
import transformers
from mindspore import mint, nn, ops

import parity
from parity.configs.translation import translate
from parity.frameworks import mindspore_side
from parity.harness.samples import stock_inputs

INPUTS = (np.random.default_rng(0).standard_normal((2, 3, 4), np.float32),)


def twins(names, used):
    """One block of square layers on each side, of which only some are called."""

    class Block(torch.nn.ModuleDict):
        def forward(self, x):
            return sum(self[name](x) * (index + 1) for index, name in enumerate(used))

    class Ported(nn.Cell):
        def construct(self, x):
            return sum(getattr(self, name)(x) * (index + 1) for index, name in enumerate(used))

    port = Ported()
    for name in names:
        setattr(port, name, nn.Dense(4, 4))
    reference = Block({name: torch.nn.Linear(4, 4) for name in names})
    return torch.nn.Sequential(reference), nn.SequentialCell(port)


def test_weights_that_no_input_reaches_go_by_their_own_names_however_alike_others_are():
    reference, port = twins(["query", "w2e_query", "e2w_query", "e2e_query"], ["query"])
    parity.load_weights(reference, port, INPUTS)
    for name, weight in reference.named_parameters():
        assert np.array_equal(port.state_dict()[name].asnumpy(), weight.detach())


def test_a_parameter_that_was_set_to_none_is_no_obstacle():
    reference = torch.nn.Sequential(torch.nn.Linear(4, 4, bias=False))
    port = nn.SequentialCell(mint.nn.Linear(4, 4))
    port[0].bias = None
    parity.load_weights(reference, port, INPUTS)
    parity.assert_parity(reference, port, INPUTS)


def test_a_port_that_raises_is_told_of_that_first():
    reference, port = twins(["first", "second"], ["first", "second"])
    port[0].first.construct = lambda x: 1 / 0
    port[0].third = nn.Dense(4, 4)
    with pytest.raises(parity.CheckpointError, match=r"^The port raised in layer '0\.first'"):
        parity.load_weights(reference, port, INPUTS)


def test_a_table_that_the_port_computed_does_not_take_a_strangers_values():
    angles, slopes = np.float32([1, 0.3, 0.1, 0.03]), np.float32([4, 3, 2, 1])

    class Reference(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("angles", torch.tensor(angles), persistent=False)
            self.register_buffer("slope_rate", torch.tensor(slopes))
            self.layer = torch.nn.Linear(4, 4)

        def forward(self, x):
            return self.layer(x * self.angles.cos()) * self.slope_rate

    class Ported(nn.Cell):
        def __init__(self):
            super().__init__()
            self.register_buffer("frequencies", ms.Tensor(angles))
            self.register_buffer("slope_rate", ms.Tensor(slopes))
            self.layer = nn.Dense(4, 4)

        def construct(self, x):
            return self.layer(x * self.frequencies.cos()) * self.slope_rate

    reference, port = Reference(), Ported()
    parity.load_weights(reference, port, INPUTS)
    assert np.array_equal(port.frequencies.asnumpy(), angles)
    parity.assert_parity(reference, port, INPUTS)


def test_a_constructor_may_read_and_write_its_weights():
    class Normed(nn.Cell):
        def __init__(self):
            super().__init__()
            self.layer = nn.Dense(4, 4, weight_init="ones")
            self.length = ms.Parameter(ops.square(self.layer.weight).sum(1))

    def written():
        layer = nn.Dense(4, 4)
        layer.bias.data.copy_(ops.ones(4) * 3)
        return layer

    assert mindspore_side.built_lazily(Normed).length.asnumpy().tolist() == [4] * 4
    layer = mindspore_side.built_lazily(written)
    assert layer.weight.has_init and layer.bias.asnumpy().tolist() == [3] * 4


def test_a_constructor_that_refuses_is_not_tried_again_with_real_weights():
    calls = []

    def refuse():
        calls.append(None)
        raise RuntimeError("only linear scaling")

    with pytest.raises(RuntimeError, match="only linear"):
        mindspore_side.built_lazily(refuse)
    assert len(calls) == 1


def test_a_reference_without_a_mask_is_given_none():
    class Unmasked(torch.nn.Module):
        def forward(self, input_ids):
            return input_ids

    assert list(stock_inputs(parity.Text(), transformers.BertConfig(), Unmasked())) == ["input_ids"]


def test_a_missing_pad_token_and_the_blocks_of_a_cache_keep_the_ports_defaults():
    @dataclass
    class Own:
        num_layers: int = 1
        num_blocks: int = 512
        pad_token_id: int = 0

    own = translate(transformers.LlamaConfig(num_hidden_layers=3), Own).build()
    assert own == Own(3, 512, 0)


@pytest.mark.parametrize(
    "name, shapes",
    [
        ("TimesformerModel", {"pixel_values": 5}),
        ("Idefics3VisionTransformer", {"pixel_values": 4}),
    ],
)
def test_stock_inputs_follow_the_references_signature(name, shapes):
    kind = getattr(transformers, name)
    config = parity.shrink(kind.config_class())
    with torch.device("meta"):
        inputs = stock_inputs(parity.Text(), config, kind(config))
    assert {key: array.ndim for key, array in inputs.items()} == shapes


@pytest.mark.parametrize(
    "cast",
    [
        lambda layer: layer.to(dtype=ms.float16).weight,
        lambda layer: layer.weight.astype(ms.float16),
        lambda layer: layer.weight.half(),
    ],
)
def test_a_constructor_may_cast_its_weights(cast):
    before = ms.Tensor.to
    weight = mindspore_side.built_lazily(lambda: cast(nn.Dense(2, 2, weight_init="ones")))
    assert weight.dtype == ms.float16 and weight.asnumpy().tolist() == [[1, 1], [1, 1]]
    assert ms.Tensor.to is before
