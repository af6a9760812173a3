"""The bundled ports against their real references, feature by feature."""

import copy
from dataclasses import replace

import mindspore as ms
import numpy as np
import pytest
import torch
import transformers
from mindspore import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding
from transformers.models.t5.modeling_t5 import T5Attention

import parity
from parity.harness.cases import Case
from parity.harness.samples import stock_inputs
from parity_models import bert, gpt2, llama, mistral, qwen2, t5, translation, vit
from parity_models.blocks import Rotary
from parity_models.t5.model import PositionBias
from tests.zoo import culprits


def varied(declared, **fields):
    config = copy.deepcopy(declared.config)
    for name, value in fields.items():
        setattr(config, name, value)
    return replace(declared, config=config)


def agrees(declared, models=None, **changed_inputs):
    reference, port, inputs = models or Case(declared).build()
    inputs = {**inputs, **changed_inputs}
    options = {"limits": declared.limits, "excuse": declared.excuse}
    return parity.assert_parity(reference, port, inputs, **options)


def tensors(inputs):
    return {name: Tensor(np.ascontiguousarray(array)) for name, array in inputs.items()}


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
ROPES = {
    "default": {"rope_type": "default"},
    "linear": {"rope_type": "linear", "factor": 3.0},
    "dynamic": {"rope_type": "dynamic", "factor": 3.0},
    "llama3": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 128,
    },
    "yarn": YARN,
    "yarn-betas": {**YARN, "beta_fast": 8.0, "beta_slow": 2.0, "truncate": False},
    "yarn-gain": {**YARN, "attention_factor": 1.5},
    "yarn-mscale": {**YARN, "mscale": 1.0, "mscale_all_dim": 0.7},
    "old-spelling": {"type": "linear", "factor": 2.0},
}


def with_rope(rope, **fields):
    kept = {name: getattr(llama.PORT.config, name) for name in ("vocab_size", "hidden_size")}
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 3, "intermediate_size": 64}
    return transformers.LlamaConfig(**kept, **sizes, **fields, rope_scaling=dict(rope))


@pytest.mark.parametrize("length", [100, 2048])
@pytest.mark.parametrize("theta", [1e4, 5e5])
@pytest.mark.parametrize("rope", ROPES.values(), ids=ROPES)
def test_rotary_tables_agree_within_and_far_past_the_trained_length(rope, theta, length):
    config = with_rope(rope, head_dim=128, max_position_embeddings=512, rope_theta=theta)
    positions = np.arange(length)[None]
    due = LlamaRotaryEmbedding(config)(torch.zeros(1), torch.tensor(positions))
    # In dynamic scaling, the last bit of each framework's own pow is multiplied by the position.
    slack = max(5e-6, length * 2.0**-24 * (rope is ROPES["dynamic"]))
    for ours, theirs in zip(Rotary(config, 128)(Tensor(positions)), due, strict=True):
        np.testing.assert_allclose(ours.asnumpy(), theirs, atol=slack, rtol=0)


@pytest.mark.parametrize("name", ["linear", "dynamic", "yarn-mscale"])
def test_llama_agrees_past_its_trained_length(name):
    declared = replace(llama.PORT, config=with_rope(ROPES[name], max_position_embeddings=32))
    agrees(declared, position_ids=np.arange(19)[None] * 9)


def test_an_unknown_rope_type_is_named():
    config = varied(llama.PORT, rope_parameters={"rope_type": "longrope"}).config
    with pytest.raises(ValueError, match="'longrope' is none of default, linear"):
        llama.PORT.port(config)


VARIANTS = {
    "llama-biases-untied": varied(
        llama.PORT, attention_bias=True, mlp_bias=True, tie_word_embeddings=False
    ),
    "llama-one-key-head": varied(llama.PORT, num_key_value_heads=1, head_dim=8),
    "mistral-no-window": varied(mistral.PORT, sliding_window=None),
    "qwen2-window-first": varied(qwen2.PORT, layer_types=["sliding_attention", "full_attention"]),
    "gpt2-untied": varied(gpt2.LM, tie_word_embeddings=False),
    "t5-deeper-decoder": varied(t5.PORT, num_layers=1),
    "vit-oblong": varied(vit.PORT, image_size=(20, 32), patch_size=(8, 4), qkv_bias=False),
    "regression": varied(bert.CLASSIFIER, num_labels=1),
    "wide-regression": varied(gpt2.CLASSIFIER, problem_type="regression"),
    "multi-label": varied(bert.CLASSIFIER, problem_type="multi_label_classification"),
}


@pytest.mark.parametrize("declared", VARIANTS.values(), ids=VARIANTS)
def test_variants_agree_with_their_losses(declared):
    models = Case(declared).build()
    agrees(declared, models)
    loss, _ = models[1](**tensors(models[2]))
    assert loss.shape == () and 0 < loss.item() < np.inf


def test_float_labels_alone_ask_for_the_multi_label_loss():
    reference, port, inputs = Case(bert.CLASSIFIER).build()
    reference.config.problem_type = None  # it has kept its guess from the first labels
    agrees(bert.CLASSIFIER, (reference, port, inputs), labels=np.eye(3, 5, dtype=np.float32))


def test_gpt2_classifies_by_the_last_token_before_the_padding():
    declared = replace(gpt2.CLASSIFIER, inputs=parity.Text(labels=True))
    models = Case(declared).build()
    agrees(declared, models, input_ids=models[2]["input_ids"] * models[2]["attention_mask"])


def test_gpt2_without_a_pad_token_classifies_one_sample_at_a_time():
    declared = varied(gpt2.CLASSIFIER, pad_token_id=None, eos_token_id=7)
    assert not parity.translate_config(declared.config, gpt2.CLASSIFIER).errors
    _, port, inputs = Case(declared).build_unloaded()
    with pytest.raises(ValueError, match="pad_token_id"):
        port(**tensors(inputs))
    agrees(replace(declared, inputs={name: array[:1] for name, array in inputs.items()}))


@pytest.mark.parametrize(
    ("declared", "tied"),
    [(llama.PORT, True), (mistral.PORT, False), (t5.PORT, True), (t5.FLAN, False), (gpt2.LM, True)],
    ids=["llama", "mistral", "t5", "flan-t5", "gpt2-lm"],
)
def test_a_tied_head_is_the_embeddings_own_parameter(declared, tied):
    port = Case(declared).build_port()
    tables = [cell for path, cell in port.cells_and_names() if path.endswith("word_embeddings")]
    assert (port.head.weight is tables[0].embedding_table) == tied


def test_t5_with_a_head_of_its_own():
    reference, port, inputs = Case(t5.FLAN).build_unloaded()
    reference.lm_head.weight = torch.nn.Parameter(torch.randn(500, 96) / 10)
    parity.load_weights(reference, port, inputs)
    agrees(t5.FLAN, (reference, port, inputs))


@pytest.mark.parametrize("causal", [False, True])
def test_t5_s_buckets_are_the_reference_s_at_every_distance(causal):
    for count in (8, 16, 32, 64, 320):
        for furthest in (f for f in (9, 64, 128, 256, 800, 1024, 4096) if f > count // 2):
            sizes = {"num_buckets": count, "max_distance": furthest}
            config = transformers.T5Config(**{f"relative_attention_{k}": sizes[k] for k in sizes})
            distances = torch.arange(-furthest, furthest + 1)
            due = T5Attention._relative_position_bucket(distances, not causal, **sizes)
            assert np.array_equal(PositionBias(config, causal).buckets.asnumpy(), due), sizes


def test_t5_with_a_padded_target():
    mask = (np.arange(11) >= np.array([[0], [4], [2]])).astype(np.int64)
    models = Case(t5.PORT).build()
    labels = np.where(mask, models[2]["labels"], -100)
    agrees(t5.PORT, models, decoder_attention_mask=mask, labels=labels)


def test_vit_refuses_an_image_of_another_size():
    with pytest.raises(ValueError, match=r"resize to \(32, 32\)"):
        Case(vit.PORT).build_port()(ms.ops.ones((1, 3, 16, 64)))


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("batch_first", [False, True])
def test_the_translation_transformer_in_each_form(norm_first, batch_first):
    declared = varied(translation.PORT, norm_first=norm_first, batch_first=batch_first)
    _, port, inputs = models = Case(declared).build()
    result = agrees(declared, models)
    # torch's fused encoder would call none of a layer's parts. Neither side calls out_proj.
    assert all(layer.path.endswith("out_proj") for layer in result.unpaired)
    assert "transformer.encoder.layers.1.dense1" in [layer.path for layer in result.layers]
    assert torch.backends.mha.get_fastpath_enabled()

    before = port(**tensors(inputs)).asnumpy().copy()
    for name in ("attention_mask", "decoder_attention_mask"):
        inputs[name] = inputs[name] * np.array([[0], [1], [1]])
    after = port(**tensors(inputs)).asnumpy()
    assert np.isfinite(after).all()
    np.testing.assert_allclose(after[1:], before[1:], atol=1e-6)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("declared", [gpt2.LM, bert.MASKED_LM], ids=lambda port: port.name)
def test_stock_labels_keep_padding_out_of_the_loss(declared, side):
    reference = declared.reference(declared.config).eval()
    inputs = stock_inputs(parity.Text(padding_side=side, labels=True), declared.config, reference)
    assert 0.3 < (inputs["labels"] != -100).mean() < 0.7
    result = reference(**{name: torch.tensor(array.copy()) for name, array in inputs.items()})
    (slopes,) = torch.autograd.grad(result.loss, result.logits)
    assert not slopes.numpy()[inputs["attention_mask"] == 0].any()
    plain = stock_inputs(parity.Text(padding_side=side), declared.config, reference)
    assert list(plain) == ["input_ids", "attention_mask"]


def test_stock_labels_for_a_tagger_and_for_a_model_that_takes_none():
    config = varied(bert.PORT, num_labels=7).config
    tagger = transformers.BertForTokenClassification(config)
    labels = stock_inputs(parity.Text(labels=True), config, tagger)["labels"]
    assert labels.shape == (3, 19) and labels.max() == 6
    with pytest.raises(parity.UsageError, match="labels"):
        agrees(replace(bert.PORT, inputs=parity.Text(labels=True)))


def test_token_ids_need_a_vocabulary():
    config = transformers.BertConfig()
    config.__dict__["vocab_size"] = None
    with pytest.raises(parity.UsageError, match="a config with a vocab_size"):
        stock_inputs(parity.Text(), config, None)


def in_steps(port, inputs):
    """The logits of three calls that hand on the cache, and those of one full pass."""
    given = tensors({name: array for name, array in inputs.items() if name != "labels"})
    key = "decoder_input_ids" if "decoder_input_ids" in given else "input_ids"
    length, cache, parts = given[key].shape[1], None, []
    for start, end in ((0, length - 4), (length - 4, length - 1), (length - 1, length)):
        step = {**given, key: given[key][:, start:end]}
        if key == "input_ids":
            step["attention_mask"] = given["attention_mask"][:, :end]
        elif cache:
            step["input_ids"] = given["input_ids"] * 0  # the encoder must not run again
        logits, cache = port(**step, past_key_values=cache and ms.mutable(cache), use_cache=True)
        parts.append(logits.asnumpy())
    return np.concatenate(parts, 1)[:, -6:], port(**given)[0].asnumpy()[:, -6:]


@pytest.mark.parametrize(
    "declared", [gpt2.LM, llama.PORT, mistral.PORT, qwen2.PORT, t5.PORT], ids=lambda port: port.name
)
def test_cached_steps_give_the_full_pass(declared):
    np.testing.assert_allclose(*in_steps(*Case(declared).build()[1:]), atol=2e-5)


DYNAMIC = replace(llama.PORT, config=with_rope(ROPES["dynamic"], max_position_embeddings=8))


NIGHTLY = [pytest.mark.nightly]


@pytest.mark.slow
@pytest.mark.parametrize(
    "declared",
    [DYNAMIC, *(pytest.param(port, marks=NIGHTLY) for port in (gpt2.LM, qwen2.PORT, t5.FLAN))],
    ids=lambda port: port.name,
)
def test_compiled_steps_give_the_same_numbers(declared, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    _, port, inputs = Case(declared).build()
    due = in_steps(port, inputs)
    ms.set_context(mode=ms.GRAPH_MODE)
    np.testing.assert_allclose(in_steps(port, inputs), due, atol=2e-5)


PRETRAINED = [
    (llama.PORT, "decoder.blocks.11.feed_forward", nn.GELU),
    (t5.PORT, "encoder.blocks.3.feed_forward", nn.GELU),
    (t5.FLAN, "decoder.blocks.3.feed_forward", lambda: nn.GELU(approximate=False)),
    (vit.PORT, "blocks.5.feed_forward", nn.GELU),
    (gpt2.LM, "decoder.blocks.5.feed_forward", lambda: nn.GELU(approximate=False)),
    (bert.MASKED_LM, "bert.blocks.5.feed_forward", nn.GELU),
    (bert.CLASSIFIER, "bert.blocks.3.feed_forward", nn.GELU),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("declared", "path", "wrong"),
    [
        pytest.param(*case, id=case[0].name, marks=NIGHTLY * (case[0].name != "t5"))
        for case in PRETRAINED
    ],
)
def test_checkpoints_pass_and_one_wrong_activation_is_the_only_culprit(declared, path, wrong):
    models = Case(declared, pretrained=True).build()
    result = agrees(declared, models)
    assert not [layer for layer in result.unpaired if layer.type != "Dropout"]
    dict(models[1].cells_and_names())[path].act = wrong()
    result = parity.compare(*models, limits=declared.limits, excuse=declared.excuse)
    assert [(c.path, c.cause) for c in result.culprits] == [(f"{path}.act", "activation")]


class ExactRotary(nn.Cell):
    """Its angles are float64 products, so it is nearer the truth than the reference."""

    def __init__(self, base):
        super().__init__()
        angles = np.tile(np.outer(np.arange(4096), base ** (-np.arange(0, 32, 2) / 32)), 2)
        self.cos, self.sin = (ms.Tensor(f(angles), ms.float32) for f in (np.cos, np.sin))

    def construct(self, positions):
        return self.cos[positions], self.sin[positions]


def test_long_positions_are_judged_against_the_reference_s_own_rounding():
    reference, port, _ = Case(
        replace(llama.PORT, config=with_rope({"rope_type": "default"}))
    ).build()
    layer = reference.model.layers[0].self_attn.q_proj
    layer.weight.data *= 8  # sharp attention, as when trained
    port.decoder.blocks[0].attention.query.weight.set_data(ms.Tensor(layer.weight.detach().numpy()))
    tables = reference.model.rotary_emb.inv_freq.clone()
    inputs = {"input_ids": np.random.default_rng(0).integers(0, 500, (1, 2048))}

    port.decoder.rotary = ExactRotary(1e4)
    result = parity.assert_parity(reference, port, inputs)
    (widened,) = [layer for layer in result.layers if layer.own and layer.own.error > 1e-5]
    assert widened.path == "decoder.blocks.0.attention"
    assert "last bit" in widened.own_limit.reason
    assert reference.model.rotary_emb.inv_freq.equal(tables)
    assert not parity.compare(reference, port, inputs, limits=[parity.Limit(own=1e-5)]).passed

    port.decoder.rotary = ExactRotary(1e4 + 0.5)
    assert not parity.compare(reference, port, inputs).passed
    port.decoder.rotary = ExactRotary(1e4)
    port.decoder.norm.epsilon += 1e-4
    assert culprits(parity.compare(reference, port, inputs)) == ["decoder.norm"]
