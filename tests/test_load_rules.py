"""Weights that running cannot settle, and the rules that do."""

import mindspore as ms
import numpy as np
import pytest
import torch
from mindspore import nn
from torch import nn as tnn

import parity
from parity.harness.cases import Case
from parity_models import translation
from tests.zoo import decoder, fused, plain
from tests.zoo.fused import Layout
from tests.zoo.loading import bare, drawn, same, values
from tests.zoo.quick import X, cell, module

pytestmark = pytest.mark.filterwarnings("error::parity.WeightWarning", "ignore:No candidate")


def with_spares(their_names, our_names):
    reference = module(lambda s, x: s.fc(x), fc=tnn.Linear(16, 8))
    for name in their_names:
        setattr(reference, name, drawn(5))
    spares = {name: bare(5) for name in our_names}
    return reference, cell(lambda s, x: s.dense(x), dense=nn.Dense(16, 8), **spares), X


def test_weights_that_no_input_reaches_go_by_their_names():
    reference, port, inputs = with_spares(["mask_token", "cls_token"], ["class_tok", "mask"])
    assert "never read" in parity.load_weights(reference, port, inputs).notes[0]
    assert np.array_equal(port.mask.asnumpy(), reference.mask_token.detach().numpy())


def one_token():
    reference, port, _ = fused.build(Layout(groups=6))
    return reference, port, {name: np.ones((2, 1), int) for name in ("input_ids", "attention_mask")}


def wrong_width():
    reference = tnn.Sequential(tnn.Linear(16, 24), tnn.Linear(24, 8))
    return reference, nn.SequentialCell(nn.Dense(16, 20), nn.Dense(20, 8)), X


def one_block_more():
    reference, port, inputs = plain.build()
    del reference.layers[2]
    return reference, port, inputs


def overflowing():
    reference = tnn.Linear(16, 8)
    reference.weight.data[3, 3] = 1e6
    return reference, nn.Dense(16, 8, dtype=ms.float16), X


def crashing():
    reference = tnn.Sequential(tnn.Linear(16, 16), tnn.Linear(16, 16))
    return reference, cell(lambda s, x: 1 / 0, p=nn.Dense(16, 16), q=nn.Dense(16, 16)), X


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: with_spares("ab", "cd"), r"c \(5,\) could be: a; b"),
        (lambda: with_spares("", "c"), r"c \(5,\) fits no weight"),
        (one_token, r"(?s)fan.a.weight .* could be: .*q_proj.*k_proj.*several tokens"),
        (wrong_width, r"0.weight \(20, 16\) fits no weight.* 0.weight \(24, 16\)"),
        (one_block_more, "steps.2.gaze.parts.0.weight"),
        (overflowing, "float16, and its values reach 1e\\+06"),
        (crashing, r"(?s)ZeroDivisionError(?!.*could be)"),
    ],
)
def test_what_cannot_be_settled_is_an_error_and_changes_nothing(build, words):
    reference, port, inputs = build()
    ours, theirs = values(port), [p.clone() for p in reference.parameters()]
    with pytest.raises(parity.CheckpointError, match=words):
        parity.load_weights(reference, port, inputs)
    assert same(values(port), ours)
    assert all(map(torch.equal, reference.parameters(), theirs))


def test_rules_settle_the_rest_and_outweigh_the_evidence():
    reference, port, inputs = with_spares("ab", "cd")
    parity.load_weights(reference, port, inputs, rules={"c": "b"})
    assert np.array_equal(port.d.asnumpy(), reference.a.detach().numpy())
    reference, port, inputs = decoder.build()
    rule = "transformer.h.{n}.attn.c_attn.weight | transpose | part(2, of=3)"
    with pytest.warns(parity.WeightWarning, match=r"are wrong.*part\(index=0, of=3\)"):
        parity.load_weights(reference, port, inputs, {"floors.{n}.look.body.wq.weight": rule})
    value_bias = reference.transformer.h[1].attn.c_attn.bias.chunk(3)[2].detach().numpy()
    assert np.array_equal(port.floors[1].look.body.wq.bias.asnumpy(), value_bias)


@pytest.mark.parametrize(
    ("rules", "words"),
    [
        ({"dense.wieght": "fc.weight"}, "Did you mean 'dense.weight'"),
        ({"dense.weight": "fc.wieght"}, "Did you mean 'fc.weight'"),
        ({"dense.weight": "fc.weight | transpose"}, r"gives \(16, 8\)"),
        ({"dense.weight": "fc.weight | part(0, 3)"}, "8 rows do not divide"),
        ({"dense.weight": "fc.weight"}, "No rule covers dense.bias"),
        (["dense.weight"], "Weight rules are"),
    ],
)
def test_wrong_rules(rules, words):
    reference, port, _ = with_spares("", "")
    with pytest.raises(parity.ParityError, match=words):
        parity.load_weights(reference, port, rules=rules)


def test_a_port_may_ask_for_a_later_weight_s_dtype_first():
    reference, port, inputs = Case(translation.PORT).build_unloaded()

    class Asking(type(port)):
        def construct(self, *args, **kwargs):
            self.kind = self.head.weight.dtype
            return super().construct(*args, **kwargs)

    port.__class__ = Asking
    parity.load_weights(reference, port, inputs)
    assert np.array_equal(port.head.weight.asnumpy(), reference.generator.weight.detach().numpy())
