"""Fuzzing models of images and sound, whose references reject most small sizes."""

import copy
from dataclasses import dataclass

import mindspore as ms
import numpy as np
import pytest
import torch
import transformers
from mindspore import nn

import parity
from parity.frameworks import torch_side


@dataclass
class Config:
    image_size: int = 32
    patch_size: int = 2


class Windowed(torch.nn.Module):
    """It pads the image's far sides, and needs seven patches along each."""

    def __init__(self, config):
        super().__init__()
        self.stem = torch.nn.Conv2d(1, 8, config.patch_size, config.patch_size)

    def forward(self, x):
        extra = -x.shape[-1] % self.stem.stride[0]
        x = self.stem(torch.nn.functional.pad(x, (0, extra, 0, extra)))
        assert x.shape[-1] >= 7, "smaller than a window"
        return x


class PaddedToSame(nn.Cell):
    def __init__(self, config):
        super().__init__()
        self.stem = nn.Conv2d(1, 8, config.patch_size, config.patch_size, has_bias=True)

    def construct(self, x):
        return self.stem(x)


class PaddedFar(PaddedToSame):
    def construct(self, x):
        extra = (0, -x.shape[-1] % self.stem.stride[-1])
        return self.stem(ms.Tensor(np.pad(x.asnumpy(), ((0, 0), (0, 0), extra, extra))))


def declare(port):
    def image(config):
        return (np.random.default_rng(0).normal(size=(2, 1, *[config.image_size] * 2)),)

    return parity.Port("mine", reference=Windowed, port=port, config=Config(), inputs=image)


def test_a_right_port_passes_though_most_draws_are_rejected():
    result = parity.fuzz(declare(PaddedFar))
    assert result.passed and result.rejected.total() > 7 and result.cases > 14, result


def test_a_fault_is_found_among_the_few_sizes_that_are_taken():
    (found,) = parity.fuzz(declare(PaddedToSame)).counterexamples
    assert "image_size is no multiple of patch_size" in found.when


def twin_of(kind):
    """A port that is right by construction, since it calls another instance of the reference."""

    class Twin(nn.Cell):
        def __init__(self, config):
            super().__init__()
            with torch_side.seeded(0):
                self.call = torch.no_grad()(kind(copy.deepcopy(config)).eval().forward)

        def construct(self, **given):
            found = self.call(**{name: torch.tensor(x.asnumpy()) for name, x in given.items()})
            return {name: ms.Tensor(x.numpy()) for name, x in found.items() if torch.is_tensor(x)}

    return Twin


SWIN = {"image_size": 32, "patch_size": 2, "embed_dim": 16, "window_size": 4}
STAGES = {"depths": [2, 2], "num_heads": [2, 4]}


@pytest.mark.nightly
@pytest.mark.parametrize(
    ("name", "config", "varied"),
    [
        ("SwinModel", SWIN | STAGES, {"depths", "num_heads", "window_size", "image_size"}),
        ("ConvNextModel", None, {"depths", "hidden_sizes", "image_size"}),
        ("SegformerModel", None, {"num_attention_heads", "input.height"}),
        ("Wav2Vec2Model", None, {"input.samples", "hidden_size"}),
        ("WhisperModel", None, {"input.target_length", "d_model"}),
        ("ASTModel", None, {"patch_size"}),
    ],
)
def test_right_ports_of_vision_and_audio_models_pass(name, config, varied):
    kind = getattr(transformers, name)
    config = config and kind.config_class(**config)
    port = parity.Port(name, reference=kind, port=twin_of(kind), config=config, weights=None)
    result = parity.fuzz(port)
    assert result.passed and varied <= set(result.varied), (str(result), result.varied)
