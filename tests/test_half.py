"""Half precision: the dtype that is judged, the noise floor, and what `dtype=` leaves behind."""

import copy

import mindspore as ms
import numpy as np
import pytest
import torch
from mindspore import nn, ops
from torch import nn as tnn

import parity
from parity.cli import main
from parity.harness.cases import Case, Settings
from parity.precision.formats import UNITS, rounded
from parity_models import gpt2, llama, t5
from tests.zoo import culprits, put
from tests.zoo.quick import X, cell, dense, mlp, module

HALF = Settings.parse("cpu", "cpu", (), dtype="float16")


def chain(depth=3):
    reference = module(
        lambda s, x: s.layers(x),
        layers=tnn.Sequential(*(part for _ in range(depth) for part in mlp()[0])),
    )
    parts = [dense(p) if isinstance(p, tnn.Linear) else nn.GELU(False) for p in reference.layers]
    return reference, cell(lambda s, x: s.layers(x), layers=nn.SequentialCell(parts))


def scale_results(part, factor):
    plain = part.construct
    part.construct = lambda x: plain(x) * factor


def through(x):
    return x.astype(ms.bfloat16).astype(ms.float32)


def round_trip(port):
    """The port computes in bfloat16, on float32 kernels."""
    for part in port.layers:
        plain = part.construct
        part.construct = lambda x, plain=plain: through(plain(through(x)))
    for parameter in port.get_parameters():
        parameter.set_data(through(parameter))
    return port


def state(reference, port):
    tensors = [*reference.parameters(), *reference.buffers(), *port.get_parameters()]
    return [(id(t), str(t.dtype), t.data_ptr(), t.float().sum().item()) for t in tensors]


@pytest.mark.parametrize("dtype", UNITS)
def test_rounding_is_torch_s(dtype):
    numbers = np.random.default_rng(0).integers(0, 2**32, 50_000, np.uint32).view(np.float32)
    due = torch.from_numpy(numbers).to(getattr(torch, dtype)).float().numpy()
    np.testing.assert_array_equal(rounded(numbers, dtype), due)


def test_a_right_port_passes_and_both_models_are_left_as_they_were():
    reference, port = chain()
    before = state(reference, port)
    result = parity.compare(reference, port, X, dtype=torch.float16)
    assert result.passed
    assert (result.environment.dtype, result.environment.reference_dtype) == ("float16", "float32")
    assert all(layer.own.error > 1e-4 for layer in result.layers if layer.type == "Dense")
    assert all("float16" in layer.own_limit.reason for layer in result.layers)
    assert state(reference, port) == before
    assert parity.compare(reference, port, X).passed


def test_they_are_left_so_after_an_exception_too():
    reference, port = chain()
    reference.bfloat16()
    port.layers[4].to_float(ms.float16).construct = lambda x: 1 / 0
    before = state(reference, port)
    with pytest.raises(parity.ParityError, match="ZeroDivisionError"):
        parity.compare(reference, port, X, dtype="float16")
    assert state(reference, port) == before
    with pytest.raises(parity.ParityError, match="ZeroDivisionError"):
        parity.compare(reference, port, X)
    assert (ops.ones(2) * ops.ones(2)).dtype == ms.float32


def test_half_a_percent_is_a_fault_in_float16_and_a_rule_overrides_that():
    reference, port = chain()
    scale_results(port.layers[3], 1.005)
    assert culprits(parity.compare(reference, port, X, dtype="float16")) == ["layers.3"]
    limits = parity.Limit(dtype="float16", own=1e-2, accumulated=3e-2)
    assert parity.compare(reference, port, X, dtype="float16", limits=limits).passed


@pytest.mark.parametrize("theirs", ["float32", "float16"])
def test_a_port_in_float16_needs_no_option(theirs):
    reference = module(
        lambda s, ids: s.out(s.words(ids)), words=tnn.Embedding(9, 16), out=tnn.Linear(16, 16)
    )
    port = cell(lambda s, ids: s.out(s.words(ids)), words=nn.Embedding(9, 16), out=nn.Dense(16, 16))
    ids = np.arange(8)[None]
    parity.load_weights(reference, port, ids)
    assert port(ms.Tensor(ids)).dtype == ms.float32  # and its lookup remembers that dtype
    port.to(dtype=ms.float16)
    result = parity.compare(reference.to(getattr(torch, theirs)), port, ids)
    assert (result.passed, result.environment.dtype) == (True, "float16")


def test_float32_holds_a_float16_port_s_code_to_the_float32_limits():
    reference, port = chain()
    port.to(dtype=ms.float16)
    assert parity.compare(reference, port, X, dtype="float32").passed
    scale_results(port.layers[3], 1.0002)
    assert parity.compare(reference, port, X).passed
    assert culprits(parity.compare(reference, port, X, dtype="float32")) == ["layers.3"]


def test_to_float_is_half_precision_only_if_it_is_meant():
    reference, port = chain()
    port.to_float(ms.float16)
    assert not parity.compare(reference, port, X).passed
    for result in (
        parity.compare(reference, port, X, dtype="float16"),
        parity.compare(reference.half(), port, X),
    ):
        assert (result.passed, result.environment.dtype) == (True, "float16")


def test_a_float32_port_keeps_the_float32_limits_against_a_bfloat16_reference():
    reference, port = chain()
    reference.bfloat16()
    parity.load_weights(reference, port, X)
    inputs = torch.from_numpy(X).bfloat16()
    result = parity.compare(reference, port, inputs)
    assert (result.passed, result.environment.dtype) == (True, "float32")
    assert result.notes == ["The reference is in bfloat16, and was raised to float32."]
    plain = port.layers[3].construct
    port.layers[3].construct = lambda x: through(plain(x))
    assert culprits(parity.compare(reference, port, inputs)) == ["layers.3"]


def test_a_reference_that_names_its_dtype_in_its_code_is_raised_too():
    reference = module(
        lambda s, x: s.b(s.a(x.half()).float().softmax(-1).to(torch.float16)),
        a=tnn.Linear(16, 16),
        b=tnn.Linear(16, 4),
    ).half()
    port = cell(lambda s, x: s.b(ops.softmax(s.a(x))), a=nn.Dense(16, 16), b=nn.Dense(16, 4))
    for ours, theirs in ((port.a, reference.a), (port.b, reference.b)):
        put(ours.weight, theirs.weight.float())
        put(ours.bias, theirs.bias.float())
    assert parity.compare(reference, port, X).passed
    assert parity.compare(reference, port, X, dtype="float16").passed


@pytest.mark.parametrize("sign", ["option", "reference", "weights"])
def test_bfloat16_through_round_trips(sign):
    reference, port = chain()
    round_trip(port)
    reference.to(torch.bfloat16 if sign == "reference" else torch.float32)
    dtype = "bfloat16" if sign == "option" else None
    result = parity.compare(reference, port, X, dtype=dtype)
    assert (result.passed, result.environment.dtype) == (True, "bfloat16")
    scale_results(port.layers[3], 1.04)
    assert culprits(parity.compare(reference, port, X, dtype=dtype)) == ["layers.3"]


def test_the_cpu_has_no_bfloat16_matmul(capsys):
    reference, port = chain(1)
    with pytest.raises(parity.ParityError, match="no bfloat16 matmul on this CPU"):
        parity.compare(reference, port, X, dtype="bfloat16")
    with pytest.raises(parity.ParityError, match="no bfloat16 matmul on this CPU"):
        parity.compare(reference, port.to(dtype=ms.bfloat16), X)
    assert main(["check", "bert", "--dtype=bfloat16"]) == 2
    printed = capsys.readouterr()
    assert "no bfloat16 matmul" in printed.err
    assert not printed.out


def test_an_unknown_dtype_is_refused():
    with pytest.raises(parity.ParityError, match="float32, float16, bfloat16"):
        parity.compare(*mlp(), X, dtype="int8")


def test_a_cell_that_spans_several_modules_is_allowed_their_rounding():
    reference, port = chain(6)
    layers = [part for part in port.layers if isinstance(part, nn.Dense)]

    def construct(s, x):
        for number, (weight, bias) in enumerate(zip(s.weights, s.biases, strict=True)):
            x = ops.dense(x, weight, bias)
            x = x if number % 2 else ops.gelu(x)
        return x

    flat = cell(
        construct,
        weights=ms.ParameterTuple(part.weight for part in layers),
        biases=ms.ParameterTuple(part.bias for part in layers),
    )
    (whole,) = parity.compare(reference, flat, X, dtype="float16").layers
    assert whole.passed
    assert whole.own_limit.value == pytest.approx(whole.accumulated_limit.value, rel=0.5)


def attention(blocked, narrowed):
    def forward(s, x):
        scores = s.q(x) @ x.mT + torch.full((7, 7), blocked).triu(1)
        return s.out(s.softmax(scores) @ x)

    def construct(s, x):
        mask = ms.Tensor(np.triu(np.full((7, 7), -1e4, np.float32), 1))
        scores = s.q(x) @ x.swapaxes(1, 2) + (mask.astype(x.dtype) if narrowed else mask)
        return s.out(s.softmax(scores) @ x)

    reference = module(
        forward, q=tnn.Linear(16, 16), softmax=tnn.Softmax(-1), out=tnn.Linear(16, 4)
    )
    parts = {"q": dense(reference.q), "softmax": nn.Softmax(), "out": dense(reference.out)}
    return reference, cell(construct, **parts)


@pytest.mark.parametrize("blocked", [-65504.0, -1e4, -1e9])
def test_masks_agree_whatever_number_they_block_with(blocked):
    result = parity.compare(*attention(blocked, narrowed=True), X, dtype="float16")
    assert (result.passed, result.notes, result.unpaired) == (True, [], [])


def test_code_for_float32_runs_with_a_note():
    result = parity.compare(*attention(-1e9, narrowed=False), X, dtype="float16")
    assert result.passed
    assert "mixes float32 with float16" in result.notes[0]
    assert __file__ in result.notes[0]


def test_what_cannot_be_made_to_run_says_what_to_do():
    def construct(s, x):
        if x.dtype != ms.float32:
            raise TypeError(f"bad dtype {x.dtype}")
        return s.a(x)

    reference = module(lambda s, x: s.a(x), a=tnn.Linear(16, 4))
    with pytest.raises(parity.ParityError, match=r"written for float32 only.*astype"):
        parity.compare(reference, cell(construct, a=dense(reference.a)), X, dtype="float16")


def test_the_first_overflow_is_the_only_culprit():
    reference, port = chain()
    with torch.no_grad():
        reference.layers[2].weight.mul_(5e4)
        reference.layers[0].bias.add_(3)
    put(port.layers[2].weight, reference.layers[2].weight)
    put(port.layers[0].bias, reference.layers[0].bias)
    result = parity.compare(reference, port, X, dtype="float16")
    assert culprits(result) == ["layers.2"]


def test_an_overflow_in_the_reference_s_own_run_excuses_nothing():
    def forward(s, x):
        x = s.a(x) * 400
        return s.b(x * x.pow(2).mean(-1, True).rsqrt())

    def normed(gain):
        def construct(s, x):
            wide = (s.a(x) * 400).float()
            return s.b((wide * ops.rsqrt((wide * wide).mean(-1, True)) * gain).astype(x.dtype))

        return cell(construct, a=dense(reference.a), b=dense(reference.b))

    reference = module(forward, a=tnn.Linear(16, 16), b=tnn.Linear(16, 16))
    assert parity.compare(reference, normed(1.0), X, dtype="float16").passed
    assert culprits(parity.compare(reference, normed(1.01), X, dtype="float16")) == [""]


@pytest.fixture(scope="module")
def built():
    return Case(llama.PORT).build()


@pytest.mark.parametrize("dtype", [None, "float16"])
def test_half_has_also_rounded_the_reference_s_frequencies(built, dtype):
    reference, inputs = copy.deepcopy(built[0]).half(), built[2]
    port = Case(llama.PORT).build_port()
    parity.load_weights(reference, port, inputs)
    result = parity.compare(reference, port, inputs, dtype=dtype)
    assert (result.passed, result.environment.dtype) == (True, dtype or "float32")
    assert reference.model.rotary_emb.inv_freq.dtype == torch.float16


def test_rotary_angles_in_float16_are_a_fault(built, monkeypatch):
    def construct(positions):
        angles = positions.half()[:, :, None] * rotary.frequencies.half()
        angles = ops.cat((angles, angles), -1)
        return ops.cos(angles), ops.sin(angles)

    rotary = built[1].decoder.rotary
    monkeypatch.setitem(vars(rotary), "construct", construct)
    inputs = {"input_ids": np.arange(60)[None]}
    assert culprits(parity.compare(*built[:2], inputs, dtype="float16")) == ["decoder.rotary"]


def test_generation_has_a_measured_limit_that_a_wrong_cache_misses(monkeypatch):
    reference, port, inputs = Case(gpt2.LM).build()
    options = {"dtype": "float16", "decoder": parity.Decoder(steps=3)}
    result = parity.compare_generation(reference, port, inputs, **options)
    assert (result.passed, result.environment.dtype) == (True, "float16")
    assert "float16" in result.generation.steps[0].limit.reason

    def construct(x, bias, rotation, past):
        return plain(x, bias, rotation, past and (past[0], past[1] * 1.05))

    part = port.decoder.blocks[1].attention
    plain = part.construct
    monkeypatch.setitem(vars(part), "construct", construct)
    result = parity.compare_generation(reference, port, inputs, **options)
    assert culprits(result) == ["decoder.blocks.1.attention"]


@pytest.mark.slow
@pytest.mark.nightly
def test_pretrained_flan_t5_whose_activations_pass_float16_s_range():
    result = Case(t5.FLAN, pretrained=True).compare(HALF)
    assert (result.passed, result.environment.dtype) == (True, "float16")
