"""Loading ports of less usual kinds: branches that tie, and weights that torch computes."""

from dataclasses import dataclass
from functools import partial

import mindspore as ms
import numpy as np
import pytest
import torch
import transformers
from torch.nn import utils
from torch.nn.utils import parametrizations, parametrize, prune

import parity
from parity.cli import main
from parity.frameworks.parametrized import computed_in, folded
from parity.harness import round_trip
from parity.harness.cases import Case
from tests.zoo import kinds
from tests.zoo.loading import same, scrambled, values

pytestmark = pytest.mark.filterwarnings("error::parity.WeightWarning", "ignore:.*is deprecated")


class Doubled(torch.nn.Module):
    def forward(self, weight):
        return 2 * weight


KINDS = {
    "u-net": kinds.u_net,
    "adapters": kinds.adapters,
    "recurrent": kinds.recurrent,
    "state space": kinds.state_space,
    "shared layers": kinds.shared_layers,
    "a table through a norm": partial(kinds.read_whole, ["norm"], 10),
    "a table through a dense layer": partial(kinds.read_whole, ["dense"], 10),
    "a square table through a dense layer": partial(kinds.read_whole, ["dense"]),
    "a square table through both": partial(kinds.read_whole, ["norm", "dense"]),
    "some rows of a table": partial(kinds.read_whole, ["dense", "norm"], 40, 16),
    "weight norm": partial(kinds.vocoder, parametrizations.weight_norm),
    "weight norm by a hook": partial(kinds.vocoder, utils.weight_norm),
}
CONVOLUTIONS = ("conv_dim", "conv_kernel", "conv_stride")
WRAPS = {
    "weight norm": parametrizations.weight_norm,
    "weight norm by a hook": utils.weight_norm,
    "spectral norm": parametrizations.spectral_norm,
    "spectral norm by a hook": utils.spectral_norm,
    "pruned": lambda layer: prune.l1_unstructured(layer, "weight", 0.3),
    "own": lambda layer: parametrize.register_parametrization(layer, "weight", Doubled()),
}


def declared(build):
    inputs = build()[2]
    return parity.Port("kind", reference=lambda: build()[0], port=lambda: build()[1], inputs=inputs)


@pytest.mark.parametrize("kind", KINDS)
def test_it_loads_agrees_and_converts_both_ways(kind, tmp_path):
    reference, port, inputs = KINDS[kind]()
    mapping = parity.load_weights(reference, port, inputs)
    assert not mapping.notes
    parity.assert_parity(reference, port, inputs)
    assert not list(round_trip.faults(Case(declared(KINDS[kind])), mapping, tmp_path))


@pytest.mark.parametrize("stacks", [False, True])
def test_experts_in_a_stack_on_one_side_only(stacks):
    reference, port, inputs = kinds.experts(not stacks, stacks)
    mapping = parity.load_weights(reference, port, inputs)
    assert not mapping.notes
    assert parity.compare_weights(reference, port, mapping).passed


@pytest.mark.parametrize("wrap", WRAPS)
def test_a_port_may_hold_the_result_of_a_parametrization(wrap):
    reference, port, inputs = kinds.vocoder(WRAPS[wrap], kinds.plain_convolution)
    before = {name: tensor.clone() for name, tensor in reference.train().state_dict().items()}
    mapping = parity.load_weights(reference, port, inputs)
    after = reference.state_dict()
    assert list(after) == list(before) and all(map(torch.equal, after.values(), before.values()))
    assert (mapping.rules["0.weight"].names, mapping.notes) == (("pre.weight",), ())
    assert parity.compare_weights(reference, port, mapping).passed
    with folded(computed_in(reference)):
        parity.assert_parity(reference, port, inputs)
    wanted = reference.eval()(torch.tensor(inputs[0])).detach().numpy()
    found = port(ms.Tensor(inputs[0])).asnumpy()
    assert np.abs(found - wanted).max() < 1e-4 * np.abs(wanted).max()
    loaded = values(port)
    parity.load_weights(reference, scrambled(port), rules=mapping)
    assert same(values(port), loaded)


def test_a_checkpoint_with_weight_norm_s_old_names(tmp_path):
    torch.save(KINDS["weight norm by a hook"]()[0].state_dict(), tmp_path / "old.pt")
    done = parity.convert(
        tmp_path / "old.pt", tmp_path / "a.ckpt", port=declared(KINDS["weight norm"])
    )
    assert (done.tensors, done.left_out) == (12, ())
    plain = declared(partial(kinds.vocoder, parametrizations.weight_norm, kinds.plain_convolution))
    with pytest.raises(parity.CheckpointError, match=r"which torch computes.*load_weights"):
        parity.convert(tmp_path / "old.pt", tmp_path / "b.ckpt", port=plain)


@pytest.mark.parametrize("stem", ["dense", "table", "norm"])
@pytest.mark.parametrize(
    ("theirs", "ours", "options"),
    [
        (("student", "teacher"), ("student_net", "teacher_net"), {}),
        (("student", "teacher"), ("online", "ema"), {}),
        (("tower1", "tower2"), ("branch_1", "branch_2"), {}),
        (("net_a", "net_b"), ("enc_a", "enc_b"), {}),
        (("a", "b"), ("p", "q"), {"is_frozen": True}),
        (("a", "b"), ("p", "q"), {"calls": (0, 1)}),
        (("tower0", "tower1"), ("branch1", "branch2"), {"calls": (0, 1)}),
    ],
    ids=["words", "synonyms", "numbers", "letters", "frozen", "order", "other numbers"],
)
def test_branches_that_the_output_treats_alike(theirs, ours, options, stem):
    reference, port, inputs = kinds.towers(theirs, ours, **{"calls": (1, 0), **options}, stem=stem)
    sources = parity.load_weights(reference, port, inputs).for_port(values(port))
    found = {(path.split(".")[0], s.names[0].split(".")[0]) for path, s in sources.items()}
    assert found == set(zip(ours, theirs, strict=True))


def test_a_frozen_teacher_s_port_passes_its_gradient_check():
    models = kinds.towers("ab", "pq", is_frozen=True, calls=(1, 0))
    parity.load_weights(*models)
    assert parity.compare_gradients(*models).passed


def test_names_go_before_a_flag_that_is_wrong():
    reference, port, inputs = kinds.towers(("student", "teacher"), ("my_student", "my_teacher"))
    reference.teacher.requires_grad_(False)
    kinds.frozen(port.my_student)
    parity.load_weights(reference, port, inputs)
    assert not parity.compare_gradients(reference, port, inputs).passed


@pytest.mark.nightly
def test_a_count_that_the_config_takes_from_a_list_needs_no_reader():
    @dataclass
    class Sizes:
        conv_dim: tuple

    port = parity.Port(
        "ear",
        reference=transformers.Wav2Vec2Model,
        port=lambda sizes: ms.nn.Dense(*sizes.conv_dim[:2]),
        port_config=Sizes,
        config=transformers.Wav2Vec2Config(**dict.fromkeys(CONVOLUTIONS, (2, 2))),
    )
    fields = parity.translate_config(transformers.Wav2Vec2Config(), port).fields
    (count,) = (field for field in fields if field.name == "num_feat_extract_layers")
    assert (count.error, count.remark) == (
        False,
        "it is the length of conv_dim, which the port reads",
    )


def test_the_weights_of_a_declared_port_take_emulation():
    assert main(["weights", "gpt2", "--emulate"]) == 0
