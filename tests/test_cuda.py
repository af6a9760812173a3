"""torch's side on a CUDA card, held to the same on the CPU. It needs no MindSpore:

pytest --noconftest tests/test_cuda.py
"""

import copy
import json
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import parity
from parity import trees
from parity.capture.inputs import Feed
from parity.cli import main
from parity.frameworks.torch_float32 import exact_float32
from parity.frameworks.torch_gradients import TapedAdapter
from parity.frameworks.torch_side import TorchAdapter, seeded
from parity.frameworks.trainer_torch import TorchTrainer
from parity.generation.generators import Builtin, generator_of
from parity.generation.reading import read
from parity.generation.sampling import Options
from parity.generation.stepping import Stepper
from parity.harness.checkpoints import seed_weights
from parity.judging.measure import measure
from parity.live import Live
from parity.recordings.replay import Recorded
from parity.result import OWN_LIMIT

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a CUDA card"),
    pytest.mark.filterwarnings("error::UserWarning"),
]

CARD = "cuda:0"
SIZES = {"vocab_size": 90, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
LENGTHS = np.array([19, 12, 5])
MASK = (np.arange(19) < LENGTHS[:, None]).astype(np.int64)
IDS = np.random.default_rng(0).integers(3, 90, MASK.shape)


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def bert(attention="sdpa"):
    config = transformers.BertConfig(**SIZES, intermediate_size=96, attn_implementation=attention)
    return transformers.BertModel(config), {"input_ids": IDS, "attention_mask": MASK}


def llama(mask=MASK[:, ::-1]):
    config = transformers.LlamaConfig(**SIZES, intermediate_size=96, num_key_value_heads=2)
    return transformers.LlamaForCausalLM(config), {"input_ids": IDS, "attention_mask": mask}


def encoder():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 96, batch_first=True), 2)
    return model, {"src": normal(3, 19, 64), "src_key_padding_mask": MASK == 0}


def convolutions():
    layers = nn.Conv2d(64, 64, 3), nn.BatchNorm2d(64), nn.ReLU(True), nn.MaxPool2d(2)
    return nn.Sequential(*layers, nn.ConvTranspose2d(64, 64, 3)), (normal(4, 64, 32, 32),)


class Packed(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.memory, self.head = kind(64, 64, 2, batch_first=True), nn.Linear(64, 8)

    def forward(self, x, lengths):
        self.memory.flatten_parameters()
        packed = pack_padded_sequence(x, lengths, batch_first=True)  # which wants them on the CPU
        return self.head(pad_packed_sequence(self.memory(packed)[0], batch_first=True)[0])


MODELS = {
    "bert": bert,
    "bert-eager": partial(bert, "eager"),
    "llama": llama,
    "llama-unpadded": partial(llama, np.ones_like(MASK)),
    "encoder": encoder,
    "convolutions": convolutions,
    "lstm": lambda: (Packed(nn.LSTM), (normal(3, 19, 64), torch.tensor(LENGTHS))),
    "gru": lambda: (nn.GRU(64, 64, bidirectional=True), (normal(19, 32, 64),)),
}
each_model = pytest.mark.parametrize("name", MODELS)


def built(name):
    """The model on the CPU, a copy on the card, and their inputs."""
    with seeded(0):
        model, inputs = MODELS[name]()
    seed_weights(TorchAdapter(model))
    return model.eval(), copy.deepcopy(model).to(CARD), inputs


def live(model, inputs, adapter=TorchAdapter):
    adapter = adapter(model)
    return Live(adapter, Feed.of(inputs, [adapter]))


def worst(found, due):
    """The largest error between two references' passes, at any module."""
    errors = []
    for ours, theirs in zip(found.record().calls, due.record().calls, strict=True):
        assert ours.node.path == theirs.node.path
        for slot, value in theirs.outputs.items():
            errors.append(measure(ours.outputs[slot].load(), value).error)
    return max(errors)


def require_close(found, due):
    assert found.keys() == due.keys()
    size = max(np.abs(array).max() for array in due.values())
    for name, array in due.items():
        limit = 1e-4 * max(np.abs(array).max(), 1e-2 * size)
        np.testing.assert_allclose(found[name], array, rtol=0, atol=limit, err_msg=name)


@each_model
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_recording_holds_what_one_from_the_cpu_does(name, dtype, tmp_path):
    *models, inputs = built(name)
    due, found = (
        Recorded(parity.record(model.to(getattr(torch, dtype)), inputs, tmp_path / place))
        for model, place in zip(models, "ab", strict=True)
    )
    assert (found.index.device, found.index.dtype) == (CARD, dtype)
    assert worst(found, due) < OWN_LIMIT
    assert [held.prints["float32"].digest for held in found.index.weights] == [
        held.prints["float32"].digest for held in due.index.weights
    ]
    assert [m.rate for m in found.index.modules] == pytest.approx(
        [m.rate for m in due.index.modules]
    )
    for half, noise in due.index.halves.items():
        ours = found.index.halves[half]
        assert ours.narrow == noise.narrow and len(ours.probes) == len(noise.probes)
        assert 0.5 < max(ours.free.values()) / max(noise.free.values()) < 2
    recording = found.record()
    made = [value for value in recording.values if value.floating and value.maker]
    assert len(found.steps_to(made, (), recording)) == len(made), found.remarks()
    assert len(found.index.graph.functions) == len(due.index.graph.functions)


def test_the_steps_inside_a_sharp_attention_are_found(tmp_path):
    *models, inputs = built("bert")
    counts = []
    for model in models:
        for layer in model.encoder.layer:
            layer.attention.self.query.weight.data *= 30
        index = Recorded(parity.record(model, inputs, tmp_path / "run")).index
        counts.append(
            sum(index.graph.steps[n].name == "softmax" for n in index.graph.makers.values())
        )
    assert counts == [2, 2]


@each_model
def test_a_live_reference_s_steps_give_its_numbers(name):
    reference = live(*built(name)[1:])
    recording = reference.record()
    made = [value for value in recording.values if value.floating and value.maker]
    steps = reference.steps_to(made, (), recording)
    assert len(steps) == len(made) and not reference.remarks()
    for value, step in steps.items():
        assert measure(np.asarray(step.again(), order="C"), value).error < OWN_LIMIT


@pytest.mark.parametrize("name", ["bert", "convolutions", "gru"])
@pytest.mark.parametrize(
    "setting",
    [
        "torch.set_float32_matmul_precision('high')",
        "torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True",
        "torch.backends.fp32_precision = 'tf32'",
        "torch.backends.cuda.matmul.fp32_precision = 'tf32'",
    ],
)
def test_the_reference_is_true_float32_whatever_the_user_has_set(name, setting):
    model, on_card, inputs = built(name)
    reference = live(on_card, inputs)

    def bare():
        arguments = reference.feed.for_model(reference.adapter)
        result = on_card(**arguments) if name == "bert" else on_card(*arguments.values())
        return next(tensor for _, tensor in trees.leaves(result, torch.Tensor)).detach()

    with exact_float32("cuda"):  # so that the setting ends with the test
        exact = bare()
        exec(setting)
        torch.backends.cudnn.conv.fp32_precision = torch.backends.cudnn.rnn.fp32_precision = "tf32"
        before = bare()
        assert worst(reference, live(model, inputs)) < OWN_LIMIT
        assert torch.equal(bare(), before)
    if torch.cuda.get_device_capability() >= (8, 0):
        assert (before - exact).abs().max() > 5 * OWN_LIMIT * exact.abs().max()


def test_the_card_s_random_numbers_are_left_alone_and_a_random_reference_is_refused(tmp_path):
    class Noisy(nn.Linear):
        def forward(self, x):
            return super().forward(x) + torch.rand_like(x)

    _, model, inputs = built("bert")
    before = torch.cuda.get_rng_state()
    parity.record(model, inputs, tmp_path / "run")
    assert torch.equal(torch.cuda.get_rng_state(), before)
    with pytest.raises(parity.UsageError, match="draws random numbers"):
        parity.record(Noisy(8, 8).to(CARD), (normal(4, 8),), tmp_path / "run")


def test_the_card_may_be_the_default_device_and_hold_the_inputs(tmp_path):
    model, on_card, inputs = built("llama")
    with torch.device(CARD):
        given = {name: torch.tensor(array.copy()) for name, array in inputs.items()}
        found = Recorded(parity.record(on_card, given, tmp_path / "a"))
    due = Recorded(parity.record(model, inputs, tmp_path / "b"))
    assert worst(found, due) < OWN_LIMIT
    ours, theirs = (each.index.halves["float16"] for each in (found, due))
    assert 0.5 < max(ours.free.values()) / max(theirs.free.values()) < 2
    assert len(ours.probes) == len(theirs.probes)


def test_each_part_of_a_model_on_two_devices_is_probed(tmp_path):
    class Split(nn.Sequential):
        def forward(self, x):
            return self[2](self[1](self[0](x)).cpu())

    model = Split(nn.Linear(8, 8).to(CARD), nn.LayerNorm(8).to(CARD), nn.LayerNorm(8))
    recorded = Recorded(parity.record(model, (normal(500, 8),), tmp_path / "run"))
    assert len(recorded.index.graph.functions) == 4  # each norm's own shape, and a probe's
    reference = live(model, (normal(500, 8),))
    with reference.answering():
        first, second = (reference.respond(n, normal(3, 8)) for n in reference.root.children[1:])
    np.testing.assert_allclose(first, second, atol=1e-6)


def alone(*arguments):
    """In a process of its own, for what spoils the card for that process."""
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True)


def told(code, folder):
    script = f"""
import torch, parity
{code}
try:
    parity.record(model, inputs, {str(folder / "run")!r})
except parity.ParityError as error:
    print(error)
"""
    done = alone("-c", script)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_an_index_out_of_range_names_its_layer(tmp_path):
    code = """
model = torch.nn.Sequential(torch.nn.Embedding(5, 8), torch.nn.BatchNorm1d(8)).cuda()
inputs = (torch.tensor([1, 7]),)
"""
    assert "The reference raised in layer '0' (Embedding)" in told(code, tmp_path)


def test_a_card_without_room_for_float32_says_so(tmp_path):
    code = """
model, inputs = torch.nn.Linear(8192, 8192, device="cuda", dtype=torch.half), (torch.ones(8192),)
torch.cuda.set_per_process_memory_fraction(3e8 / torch.cuda.mem_get_info()[1])
"""
    assert "ran out of memory" in told(code, tmp_path)
    assert not [*tmp_path.iterdir()]


@each_model
def test_gradients(name):
    def gradients(model):
        reference = live(model, inputs, TapedAdapter)
        with reference.adapter.taping(()) as tape:
            reference.record()

        def loss(result):
            first = next(tensor for _, tensor in trees.leaves(result, torch.Tensor))
            direction = normal(*first.shape)
            if isinstance(inputs, dict):
                direction *= inputs.get("attention_mask", MASK)[..., None]
            return (first * reference.adapter.from_numpy(direction)).sum()

        flows = tape.backward(loss)[1]
        assert flows.shares or name == "gru"
        return {weight.name: found for weight, found in flows.parameters.items()}

    model, on_card, inputs = built(name)
    require_close(gradients(on_card), gradients(model))


@each_model
@pytest.mark.parametrize("mode", ["training", "evaluation"])
def test_training(name, mode):
    def trained(model):
        reference = live(model, inputs)
        trainer, before = TorchTrainer(reference.adapter), copy.deepcopy(model.state_dict())

        def loss(result):
            first = next(tensor for _, tensor in trees.leaves(result, torch.Tensor))
            return (first[0] - 1).square().mean()

        with trainer.preserved():
            trainer.set_mode(mode)
            updater = trainer.updater(lambda model: torch.optim.SGD(model.parameters(), 0.01), 3)
            for _ in range(3):
                arguments = reference.feed.for_model(reference.adapter)
                updater.update(trainer.gradients(arguments, loss, updater.parameters, 1.0)[1])
            after = {entry.name: trainer.read(entry).copy() for entry in reference.adapter.entries}
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
        return after

    model, on_card, inputs = built(name)
    require_close(trained(on_card), trained(model))


@pytest.mark.parametrize("beams", [1, 3])
def test_generation(beams):
    def tokens(model):
        reference = live(model, inputs)
        reading = read(reference.adapter, reference.feed, None)
        stepper = Stepper(reference.adapter, reading.form)
        options = Options(max_new_tokens=6, num_beams=beams)
        generators = generator_of(stepper, reading.vocabulary), Builtin(stepper)
        return [each.tokens(reading.form.prompt, options) for each in generators]

    model, on_card, inputs = built("llama")
    assert tokens(on_card) == tokens(model)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_torch_s_attention_kernels_are_right_timed_and_weighed(dtype, tmp_path):
    command = ["attention", "kernel=torch-*", "length=272", "--sweep", "--seconds=0"]
    command += ["--reference-device=gpu", f"--dtype={dtype}", f"--reports={tmp_path}"]
    with exact_float32("cuda"):
        torch.set_float32_matmul_precision("high")
        assert main(command) == 0
    (run,) = json.loads((tmp_path / "attention.json").read_text())["runs"]
    peaks = {
        row["kernel"]: row["peak_bytes"]
        for row in run["results"]
        if row["median"] and row["case"]["name"] == "prefill-causal-1x12x272x64-forward"
    }
    assert len(peaks) == (4 if dtype == "float32" else 6)
    assert peaks["torch-eager"] - peaks["torch-sdpa-efficient"] >= 2 * 12 * 272 * 272


def test_a_kernel_that_spoils_the_card_gets_no_other_called_wrong(tmp_path):
    (tmp_path / "mine.py").write_text("""
import parity, torch
def build(case):
    rows = torch.arange(case.queries) + 1
    return lambda query, key, value: query[:, :, rows]
MINE = parity.AttentionKernel("mine", build, "torch")
""")
    options = f"--kernel={tmp_path / 'mine.py'}", "--reference-device=gpu", f"--reports={tmp_path}"
    done = alone("-m", "parity", "attention", "kernel=mine,torch-sdpa", *options)
    assert "WRONG mine" in done.stdout and "WRONG torch" not in done.stdout, done.stdout
    assert done.returncode == 2 and "since mine failed on it" in done.stderr, done.stderr
