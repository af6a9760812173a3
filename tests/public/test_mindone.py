"""mindone's models, which are written for Ascend, against transformers 4.57's."""

import copy
from importlib import import_module
from importlib.util import find_spec

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn

import parity
from parity.cli import main
from parity.harness.cases import Case, Settings
from parity.report.storage import load_run
from parity.sweeping.architectures import declare, find_architectures

pytestmark = [
    pytest.mark.nightly,
    pytest.mark.skipif(not find_spec("mindone"), reason="mindone is not installed"),
]

EMULATING = Settings.parse("cpu", "cpu", (), emulate=True)
AGREEING = """
albert bart beit bert biogpt bloom clip codegen cohere convnext deberta deit dinov2 distilbert
electra falcon gemma gemma2 gpt2 gpt_neo gpt_neox gptj granite granitemoe llama m2m_100 mamba2
marian mbart mixtral mobilebert mpnet mpt mt5 olmo opt pegasus phi plbart qwen2 qwen2_moe resnet
roberta siglip stablelm starcoder2 swin t5 vit wav2vec2 whisper xlnet
""".split()  # noqa: SIM905


def test_one_command_sweeps_them(tmp_path):
    command = ["sweep", "mindone.transformers", *AGREEING, "qwen3", "mistral", "esm", "--emulate"]
    assert main([*command, "--reports", str(tmp_path)]) == 1
    run = load_run(tmp_path / "results.json")
    assert [result.name for result in run.results if result.passed] == [*AGREEING, "qwen3"]
    assert [result.name for result in run.results if not result.passed] == ["mistral"]
    assert [case.name for case in run.not_run] == ["esm"]


def mask_the_window(port):
    """It builds its causal mask without the window."""
    (model,) = (cell for _, cell in port.cells_and_names() if type(cell).__name__ == "MistralModel")
    update, window = model._update_causal_mask, model.config.sliding_window

    def windowed(*given, **named):
        mask = update(*given, **named).asnumpy()
        far = np.tril(np.ones(mask.shape[-2:], bool), -window)
        return ms.Tensor(np.where(far, np.finfo(np.float32).min, mask))

    model._update_causal_mask = windowed


def give_local_layers_their_base(port):
    """Its rotary cell ignores the base that it is given, and reads the global one."""
    for layer in port.layers:
        if layer.attn.local_attention != (-1, -1):
            config = copy.deepcopy(port.config)
            config.rope_theta = config.local_rope_theta
            layer.attn.rotary_emb = type(layer.attn.rotary_emb)(config, None, None)


def name_the_rates(port):
    """It calls nn.Dropout(rate), whose first argument is the share to keep."""
    for _, cell in list(port.cells_and_names()):
        for name, part in cell.name_cells().items():
            if type(part) is nn.Dropout and part.p is None:
                setattr(cell, name, nn.Dropout(p=part.keep_prob))


def drop_in_training(port):
    """Its StableDropout returns its input, in training too."""
    for _, cell in list(port.cells_and_names()):
        for name, part in cell.name_cells().items():
            if type(part).__name__ == "StableDropout":
                setattr(cell, name, nn.Dropout(p=part.drop_prob))


def follow_the_attention_type(port):
    """On short input it falls back to full attention, yet passes the sparse one's arguments."""
    for layer in port.encoder.layers:
        layer.self_attn.config = copy.deepcopy(layer.self_attn.config)
        layer.self_attn.config.attention_type = "original_full"


@pytest.mark.parametrize(
    "name, culprit, cause, correct",
    [
        ("mistral", "", "attention-mask", mask_the_window),
        ("idefics2", "text_model", "attention-mask", mask_the_window),
        ("modernbert", "layers.1.attn", "rotary", give_local_layers_their_base),
        ("gpt_bigcode", "drop", "dropout", name_the_rates),
        (
            "sew-d",
            "encoder.encoder.layer.0.attention.self.pos_dropout",
            "dropout",
            drop_in_training,
        ),
        (
            "bigbird_pegasus",
            "encoder.layers.0.self_attn",
            "attention-mask",
            follow_the_attention_type,
        ),
    ],
)
def test_each_divergence_goes_once_it_is_corrected(name, culprit, cause, correct):
    library = import_module("mindone.transformers")
    with Case(declare(library, *find_architectures(library, [name]))).built(EMULATING) as built:
        culprits = built.compare().culprits
        assert culprits[0].path == culprit and {found.cause for found in culprits} == {cause}
        correct(built.arguments[1])
        result = built.compare()
    assert result.passed, str(result)


@pytest.mark.parametrize("name", ["wavlm", "wav2vec2-conformer"])
def test_a_position_convolution_agrees_once_it_has_its_bias(name):
    library = import_module("mindone.transformers")
    with Case(declare(library, *find_architectures(library, [name]))).built(EMULATING) as built:
        assert "pos_conv_embed.conv.bias has no counterpart" in str(built.compare())
        theirs, ours = (model.encoder.pos_conv_embed.conv for model in built.arguments[:2])
        ours.weight_norm_cell.has_bias = True
        ours.weight_norm_cell.bias = ms.Parameter(ms.Tensor(theirs.bias.detach().numpy()))
        result = built.compare()
    assert result.passed, str(result)


def test_fuzzing_finds_that_mistral_ignores_its_window():
    import transformers

    config = transformers.MistralConfig(
        vocab_size=100,
        hidden_size=48,
        intermediate_size=80,
        num_hidden_layers=2,
        num_attention_heads=6,
        num_key_value_heads=2,
        attn_implementation="eager",
    )
    port = parity.Port(
        "mistral",
        reference=transformers.MistralModel,
        port=import_module("mindone.transformers").MistralModel,
        config=config,
    )
    assert Case(port).compare(EMULATING).passed
    first = parity.fuzz(port, settings=EMULATING).counterexamples[0]
    assert "sliding_window" in first.when
    assert [culprit.cause for culprit in first.culprits] == ["attention-mask"]
