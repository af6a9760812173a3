"""`parity.generate` decodes as transformers does."""

from functools import cache, wraps

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import parity
from parity.generation.sampling import Options, distribution
from parity.harness.cases import Case
from parity_models import t5
from tests.zoo import caching
from tests.zoo.quick import cell

QUICK = settings(max_examples=60, deadline=None, derandomize=True, database=None)


@cache
def models():
    reference, port, inputs = caching.build()
    reference.lm_head.weight.data[8:] = 0  # few likely tokens, so that the end token comes often
    reference.lm_head.weight.data *= 3
    port.trunk.head.weight.set_data(caching.Tensor(reference.lm_head.weight.detach().numpy()))
    return reference, port, inputs


def theirs(reference, inputs, **options):
    return reference.generate(**{k: torch.tensor(v) for k, v in inputs.items()}, **options)


@QUICK
@given(
    num_beams=st.integers(1, 4),
    max_new_tokens=st.integers(1, 7),
    length_penalty=st.sampled_from([-1.0, 0.0, 0.6, 1.0, 2.0]),
    repetition_penalty=st.sampled_from([1.0, 1.1]),
    eos_token_id=st.none()
    | st.integers(0, 7)
    | st.lists(st.integers(0, 7), min_size=2, max_size=2),
)
def test_searches_give_transformers_tokens(**options):
    reference, _, inputs = models()
    options["pad_token_id"] = 9
    due = theirs(reference, inputs, **options).tolist()
    assert parity.generate(reference, inputs, **options).tolist() == due


@QUICK
@given(
    temperature=st.floats(0.2, 3),
    top_k=st.integers(0, 100),
    top_p=st.floats(0, 1),
    repetition_penalty=st.floats(0.5, 3),
)
def test_distributions_are_transformers(**options):
    reference, _, inputs = plain()
    shown = {"output_scores": True, "output_logits": True, "return_dict_in_generate": True}
    due = theirs(reference, inputs, do_sample=True, max_new_tokens=1, **options, **shown)
    seen = np.where(inputs["attention_mask"], inputs["input_ids"], -1)
    found = distribution(due.logits[0].numpy(), seen, Options(**options))
    np.testing.assert_allclose(found, due.scores[0].softmax(-1), atol=1e-5)


@cache
def plain():
    return caching.build()


@pytest.mark.parametrize("kind", [caching.Tuples, caching.InPlace, caching.Objects])
def test_a_cell_decodes_with_its_cache(kind):
    reference, port, inputs = caching.build(kind)
    due = theirs(reference, inputs, max_new_tokens=6, num_beams=2).tolist()
    assert parity.generate(port, inputs, max_new_tokens=6, num_beams=2).tolist() == due


def test_beams_keep_their_cache_when_it_grows_as_long_as_they_are_many(monkeypatch):
    reference, port, inputs = caching.build(caching.Tuples)
    inputs = {name: given[:1, -3:] for name, given in inputs.items()}
    fed, construct = [], port.construct

    @wraps(construct)
    def counting(*arguments, **named):
        fed.append(named["input_ids"].shape[1])
        return construct(*arguments, **named)

    monkeypatch.setitem(vars(port), "construct", counting)
    options = {"max_new_tokens": 6, "num_beams": 5}
    due = theirs(reference, inputs, **options).tolist()
    assert parity.generate(port, inputs, **options).tolist() == due
    assert fed[-6:] == [3, 1, 1, 1, 1, 1]


def test_sampling_is_seeded_and_keeps_to_its_tokens():
    _, port, inputs = plain()
    many = {name: value[:1].repeat(200, 0) for name, value in inputs.items()}
    options = {"do_sample": True, "top_k": 3, "max_new_tokens": 1}
    first, again, other = (parity.generate(port, many, **options, seed=s)[:, -1] for s in (1, 1, 2))
    assert (len(set(first)), (first == again).all(), (first == other).all()) == (3, True, False)


def test_an_encoder_decoder_starts_from_its_start_token():
    reference, port, inputs = Case(t5.PORT).build()
    source = {name: inputs[name] for name in ("input_ids", "attention_mask")}
    found = parity.generate(port, source, decoder_start_token_id=0, max_new_tokens=4, num_beams=2)
    assert (
        found.tolist() == theirs(reference.eval(), source, max_new_tokens=4, num_beams=2).tolist()
    )
    with pytest.raises(parity.UsageError, match="give decoder_start_token_id"):
        parity.generate(port, source)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"max_new_token": 3}, "Did you mean 'max_new_tokens'"),
        ({"temperature": 0, "do_sample": True}, "for greedy search leave out do_sample"),
        ({"eos_token_id": "</s>"}, "whole number"),
        ({"eos_token_id": 90}, "the model has 90 tokens"),
        ({"top_p": 90}, "from 0 to 1"),
        ({"num_beams": 2, "do_sample": True}, "does not sample"),
    ],
)
def test_wrong_options(options, words):
    _, port, inputs = plain()
    with pytest.raises(parity.UsageError, match=words):
        parity.generate(port, inputs, **options)


def test_right_padding_is_refused():
    _, port, inputs = plain()
    with pytest.raises(parity.UsageError, match="Pad on the left"):
        parity.generate(port, {**inputs, "attention_mask": inputs["attention_mask"][:, ::-1]})


def test_inputs_of_any_kind_give_the_same_tokens():
    _, port, inputs = plain()
    due = parity.generate(port, inputs, max_new_tokens=2).tolist()
    for convert in (torch.tensor, caching.Tensor, np.ndarray.tolist):
        given = {name: convert(value) for name, value in inputs.items()}
        assert parity.generate(port, given, max_new_tokens=2).tolist() == due


def test_sequence_first_ids_grow_along_their_own_axis():
    _, port, inputs = plain()
    turned = cell(lambda self, ids: self.inner(ids.T)["logits"].swapaxes(0, 1), inner=port)
    ids = inputs["input_ids"]
    due = parity.generate(port, ids, max_new_tokens=3)
    assert parity.generate(turned, ids.T, max_new_tokens=3).tolist() == due.T.tolist()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda x: {"input_ids": x["input_ids"][0]}, r"\(samples, length\) matrix"),
        (lambda x: {"input_ids": x["input_ids"][:, :0]}, r"\(samples, length\) matrix"),
        (lambda x: {"input_ids": x["input_ids"] + 1000}, "should be in the range"),
        (lambda x: {**x, "attention_mask": x["attention_mask"][:, 1:]}, "Make them equal"),
    ],
)
def test_wrong_inputs(change, words):
    _, port, inputs = plain()
    with pytest.raises(parity.ParityError, match=words):
        parity.generate(port, change(inputs))


def test_a_model_without_a_head_is_refused():
    reference, _, inputs = plain()
    with pytest.raises(parity.UsageError, match="returns hidden states"):
        parity.generate(reference.transformer, inputs)
