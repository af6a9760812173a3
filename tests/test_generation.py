"""`compare_generation` passes right decoders of every convention, and places each fault."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from mindspore import Tensor, nn, ops
from transformers import LlamaConfig, LlamaModel

import parity
from parity.harness.cases import Case, Settings
from parity_models import bert, llama, t5, translation, vit
from tests.zoo import caching, culprits, seeded
from tests.zoo.caching import build
from tests.zoo.quick import cell, module

MIXER = "trunk.storeys.1.mixer"


def kinds(result):
    return {problem.kind for problem in result.problems}


@pytest.mark.parametrize(
    "kind", [caching.Tuples, caching.InPlace, caching.Objects, caching.Buffers, caching.Inside]
)
def test_each_convention_passes_and_shows_a_fault_in_its_cache(kind):
    reference, port, inputs = build(kind)
    attributes, state = dict(vars(port)), [p.asnumpy().copy() for p in port.get_parameters()]
    result = parity.compare_generation(reference, port, inputs)
    assert result.passed, result
    found = result.generation
    assert {step.way for step in found.steps} == {"full", "cached"}
    assert [search.options.get("num_beams") for search in found.searches] == [None, 3]
    assert all(search.port_tokens == search.reference_tokens for search in found.searches)
    assert vars(port).keys() == attributes.keys()
    assert all(map(np.array_equal, state, (p.asnumpy() for p in port.get_parameters())))

    wrong = parity.compare_generation(*build(kind, prepended=[1]))
    assert [(c.path, c.step, c.cause) for c in wrong.culprits] == [(MIXER, 1, "cache")]


@pytest.mark.parametrize(
    ("faults", "paths", "step", "words"),
    [
        ({"prepended": [0, 1]}, ["trunk.storeys.0.mixer", MIXER], 1, "Without one it agrees"),
        ({"late": [1]}, [MIXER], 5, "at step 5 after a prompt of 6"),
        ({"rounded": [1]}, [MIXER], 11, "the logits hardly show it"),
        ({"top_left": [1]}, [MIXER], 3, "fed 3 tokens at once"),
        ({"mask_dropped": [1]}, ["trunk.storeys.1"], 1, f"It gives {MIXER} no mask"),
        ({"offset_dropped": [1]}, ["trunk.storeys.1"], 1, "0 where 6 tokens are cached"),
        ({"one_ahead": []}, ["trunk"], 1, "What it passes to trunk.places"),
        ({"padding_counted": []}, ["trunk"], 1, "What it passes to trunk."),
        ({"one_slot": []}, ["trunk"], 1, "What it passes to trunk.storeys.1"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_cache_fault_is_traced_to_its_step_and_cell(faults, paths, step, words):
    models = build(**faults)
    assert parity.compare(*models).passed
    result = parity.compare_generation(*models)
    assert (result.passed, culprits(result)) == (False, paths)
    assert {culprit.step for culprit in result.culprits} == {step}
    assert words in str(result)


def test_hidden_states_in_the_result_are_not_taken_for_the_cache():
    assert parity.compare_generation(*build(caching.WithStates)).passed


def test_what_one_sequence_leaves_behind_fails_the_next():
    result = parity.compare_generation(*build(caching.Inside, not_reset=[]))
    assert "something is left of the one before" in str(result)


def test_a_cache_for_one_token_can_say_so():
    models = build(top_left=[1])
    assert "Decoder(one_token=True)" in str(parity.compare_generation(*models))
    assert parity.compare_generation(*models, decoder=parity.Decoder(one_token=True)).passed


@pytest.mark.parametrize("kind", [caching.Tuples, caching.Uncached])
def test_a_fault_of_the_full_pass_gets_its_culprit(kind):
    result = parity.compare_generation(*build(kind, scale=[1]))
    assert (result.passed, culprits(result), kinds(result)) == (False, [MIXER], {"logits"})


def test_a_port_without_positions_is_held_to_the_reference_s_forward():
    result = parity.compare_generation(*build(caching.Uncached))
    assert result.passed, result
    assert "counts left padding as positions" in str(result)


def test_a_port_s_own_generate_is_tested_under_each_option_that_it_takes():
    result = parity.compare_generation(*build(caching.Generating))
    assert result.passed, result
    searches, distributions = result.generation.searches, result.generation.distributions
    assert [search.decoder for search in searches] == ["port", "port", "port", "parity"]
    assert {(found.decoder, found.draws) for found in distributions} == {("port", 2048)}


@pytest.mark.parametrize(
    ("fault", "kind", "option"),
    [
        ("top_k", "distribution", "top_k"),
        ("top_p", "distribution", "top_p"),
        ("order", "distribution", "temperature"),
        ("penalty_sign", "distribution", "repetition_penalty"),
        ("no_padding", "tokens", "eos_token_id"),
        ("one_more", "tokens", "the reference has stopped"),
    ],
)
def test_faults_in_a_port_s_own_generate(fault, kind, option):
    result = parity.compare_generation(*build(caching.Generating, **{fault: []}))
    assert kinds(result) == {kind}
    assert any(option in problem.message for problem in result.problems)


def test_a_loop_that_gets_the_right_tokens_from_wrong_logits():
    reference, port, inputs = build()
    head, bias = reference.lm_head.weight.data, reference.transformer.ln_f.bias.data
    head[7] = bias = bias.mul_(10)  # so that token 7 always wins
    port.trunk.head.weight.set_data(Tensor(head.numpy()))
    port.trunk.norm.beta.set_data(Tensor(bias.numpy()))

    def generate(port, input_ids, max_new_tokens):
        assert len(input_ids) == 1
        for _ in range(max_new_tokens):
            best = port(input_ids[:, -2:])["logits"][:, -1:].argmax(-1)
            input_ids = ops.cat((input_ids, best.astype(input_ids.dtype)), 1)
        return input_ids

    decoder = parity.Decoder(generate=generate)
    result = parity.compare_generation(reference, port, inputs, decoder=decoder)
    assert kinds(result) == {"logits"}
    assert "In the port's generate, the logits are off" in str(result)


@pytest.mark.parametrize("is_named", [True, False])
def test_an_end_token_that_generate_has_without_being_told(is_named):
    reference, port, inputs = build()
    usual = parity.compare_generation(reference, port, inputs).generation.searches[1]
    end = reference.generation_config.eos_token_id = usual.port_tokens[0][2]

    def named(port, input_ids, attention_mask, max_new_tokens, num_beams, eos_token_id=end):
        given = {"input_ids": input_ids, "attention_mask": attention_mask}
        options = {"num_beams": num_beams, "eos_token_id": eos_token_id}
        return parity.generate(port, given, max_new_tokens=max_new_tokens, **options)

    def written_in(port, input_ids, attention_mask, max_new_tokens, num_beams):
        return named(port, input_ids, attention_mask, max_new_tokens, num_beams)

    decoder = parity.Decoder(generate=named if is_named else written_in)
    result = parity.compare_generation(reference, port, inputs, decoder=decoder)
    assert result.passed, result


def test_an_option_that_generate_refuses_is_left_to_parity():
    def generate(port, input_ids, **options):
        if options.get("num_beams", 1) > 1 or options.get("do_sample"):
            raise NotImplementedError
        return parity.generate(port, (input_ids,), max_new_tokens=options.pop("max_new_tokens"))

    result = parity.compare_generation(*build(), decoder=parity.Decoder(generate=generate))
    assert "The port's generate refuses beam search." in result.notes
    assert result.generation.searches[-1].decoder == "parity"
    assert kinds(result) == {"tokens"}  # it ignores the other options, which it does not refuse


def test_a_recurrent_state_that_is_dropped_blames_the_caller():
    def forward(self, ids):
        return self.head(self.rnn(self.words(ids))[0])

    class Port(nn.Cell):
        def __init__(self):
            super().__init__()
            self.words, self.head = nn.Embedding(30, 8), nn.Dense(8, 30)
            self.rnn, self.drops = nn.GRU(8, 8, batch_first=True), False

        def construct(self, ids, hidden=None):
            x, hidden = self.rnn(self.words(ids), None if self.drops else hidden)
            return self.head(x), hidden

    parts = {"words": torch.nn.Embedding(30, 8), "head": torch.nn.Linear(8, 30)}
    reference = module(forward, **parts, rnn=torch.nn.GRU(8, 8, batch_first=True))
    models = reference, Port(), (np.random.default_rng(0).integers(0, 30, (2, 12)),)
    parity.load_weights(*models)
    assert parity.compare_generation(*models).passed
    models[1].drops = True
    assert culprits(parity.compare_generation(*models)) == [""]


@pytest.mark.parametrize("slip", [1.0, 1.01])
def test_scores_are_compared_exactly(slip):
    def generate(port, input_ids, max_new_tokens, temperature=1.0, output_scores=False):
        if output_scores:
            return input_ids, port(input_ids)["logits"][:, -1] / temperature * slip
        return parity.generate(port, (input_ids,), max_new_tokens=max_new_tokens)

    result = parity.compare_generation(*build(), decoder=parity.Decoder(generate=generate))
    found = result.generation.distributions[0]
    assert (found.decoder, found.draws, result.passed) == ("port", 0, slip == 1)


@pytest.mark.parametrize(("gap", "near_tie"), [(0.0, True), (1e-2, False)])
def test_a_near_tie_is_told_from_a_fault(gap, near_tie):
    """Every token has a twin that scores a little less, and the port prefers the twin."""
    reference, port, inputs = build()
    half = caching.VOCABULARY // 2
    head = reference.lm_head.weight.data
    head[half:] = head[:half] * (1 - gap)
    port.trunk.head.weight.set_data(Tensor(head.numpy()))

    def generate(port, input_ids, max_new_tokens):
        ids = parity.generate(port, (input_ids,), max_new_tokens=max_new_tokens)
        ids[:, 2 - max_new_tokens] = (ids[:, 2 - max_new_tokens] + half) % (2 * half)
        return ids

    result = parity.compare_generation(
        reference, port, inputs, decoder=parity.Decoder(generate=generate)
    )
    partings = result.generation.searches[0].partings
    assert {(parting.step, parting.near_tie) for parting in partings} == {(2, near_tie)}
    assert ("tokens" not in kinds(result)) == near_tie
    assert ("That is a near tie" if near_tie else "That is no near tie") in str(result)


def test_a_convention_that_must_be_declared():
    models = build(caching.Unmade)
    with pytest.raises(parity.UsageError, match=r"Decoder\(cache=lambda port"):
        parity.compare_generation(*models)

    def step(port, inputs, start, cache):
        cache = cache if start else caching.Shelf()
        return port(**inputs, cache=cache), cache

    for decoder in (parity.Decoder(cache=lambda port: caching.Shelf()), parity.Decoder(step=step)):
        assert parity.compare_generation(*models, decoder=decoder).passed
        wrong = parity.compare_generation(*build(caching.Unmade, late=[1]), decoder=decoder)
        assert culprits(wrong) == [MIXER]


def test_an_encoder_decoder_s_cache_fault():
    reference, port, inputs = Case(t5.PORT).build()
    bias = port.decoder.position_bias
    right = type(bias).construct
    stuck = {"construct": lambda self, length, past=0: right(self, length)[:, :, : length - past]}
    bias.__class__ = type("Stuck", (type(bias),), stuck)
    result = parity.compare_generation(reference, port, inputs)
    assert [(c.path, c.step) for c in result.culprits] == [("decoder.position_bias", 1)]


def test_a_reference_whose_cache_is_not_its_full_pass():
    config = copy.deepcopy(llama.PORT.config).to_dict()
    config |= {"max_position_embeddings": 8, "rope_parameters": None}
    config = LlamaConfig(**config, rope_scaling={"rope_type": "dynamic", "factor": 4.0})
    result = Case(replace(llama.PORT, config=config)).compare_generation(
        Settings.parse("cpu", "cpu", ())
    )
    assert result.passed, result
    assert "differ from its full pass" in str(result)


def test_a_decoder_without_a_head_has_its_cache_checked():
    class Headless(nn.Cell):
        def __init__(self, config):
            super().__init__()
            self.decoder = llama.model.Decoder(config)

        def construct(
            self, input_ids, attention_mask, position_ids=None, past=None, use_cache=False
        ):
            x, cache = self.decoder(input_ids, attention_mask, position_ids, past)
            return (x, cache) if use_cache else x

    case = Case(replace(llama.PORT, reference=LlamaModel, port=Headless, inputs=parity.Text()))
    result = case.compare_generation(Settings.parse("cpu", "cpu", ()))
    assert (case.may_decode, result.passed, result.generation.searches) == (True, True, [])
    assert any(step.way == "cached" for step in result.generation.steps)


def test_sequence_first_inputs_with_a_causal_mask_among_them():
    reference, port, _ = Case(translation.PORT).build()

    def call(self, src, tgt, tgt_mask):
        assert tuple(tgt_mask.shape) == (len(tgt),) * 2
        return self.inner(src.T, src.T * 0 + 1, tgt.T).swapaxes(0, 1)

    ids = np.random.default_rng(0).integers(1, 500, (2, 10, 3))
    inputs = (*ids, np.triu(np.full((10, 10), -np.inf, np.float32), 1))
    result = parity.compare_generation(
        module(call, inner=reference), cell(call, inner=port), inputs
    )
    assert result.passed, result
    assert np.shape(result.generation.searches[0].port_tokens) == (3, 9)


def test_what_is_no_decoder():
    assert [Case(port).may_decode for port in (bert.MASKED_LM, vit.PORT, t5.PORT)] == [0, 0, 1]
    with pytest.raises(parity.UsageError, match="is no decoder"):
        parity.compare_generation(*Case(bert.MASKED_LM).build())
    words = seeded(torch.nn.Embedding(9, 4))
    pooled = module(lambda self, ids: self.words(ids).mean(1), words=words)
    with pytest.raises(parity.UsageError, match="is no decoder"):
        parity.compare_generation(
            pooled, cell(lambda self, ids: ops.ones(4)), (np.eye(8, dtype=int),)
        )


@pytest.mark.parametrize(
    ("decoder", "words"),
    [
        (lambda: parity.Decoder(ids="inputs_ids"), "Did you mean 'input_ids'"),
        (lambda: parity.Decoder(steps=0), "from 1 to 4096"),
        (lambda: parity.Decoder(cache=[]), "must be a function"),
        (lambda: parity.Decoder(step=lambda *_: None), r"must return \(logits, cache\)"),
        (lambda: parity.Decoder(generate=lambda port, ids: "text"), "no row of token ids"),
        (lambda: parity.Decoder(generate=lambda port: 0), r"in generate\(ids\).*TypeError"),
        (lambda: "greedy", "must be a parity.Decoder"),
    ],
)
def test_misuse(decoder, words):
    with pytest.raises(parity.ParityError, match=words):
        parity.compare_generation(*build(), decoder=decoder())


def test_the_result_is_saved_whole(tmp_path):
    for faults in ({}, {"late": [1]}, {"no_padding": []}):
        result = parity.compare_generation(*build(caching.Generating, **faults))
        result.save_json(tmp_path / "results.json")
        assert parity.load_results(tmp_path / "results.json") == [result]
