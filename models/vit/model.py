"""ViT: an encoder over an image's patches, which classifies by one more, learnt, token."""

from typing import Any

from mindspore import Parameter, Tensor, nn, ops
from mindspore.common.initializer import TruncatedNormal, initializer

from ..blocks import Block, ClassificationLoss, FeedForward, SelfAttention


def sides(size: Any) -> tuple[int, ...]:
    return (size, size) if isinstance(size, int) else tuple(size)


class Embeddings(nn.Cell):
    def __init__(self, config: Any) -> None:
        super().__init__()
        width, patch = config.hidden_size, sides(config.patch_size)
        self.size = sides(config.image_size)
        tokens = 1 + (self.size[0] // patch[0]) * (self.size[1] // patch[1])
        # MindSpore's defaults pad the image and have no bias.
        self.patches = nn.Conv2d(
            config.num_channels, width, patch, stride=patch, pad_mode="valid", has_bias=True
        )
        self.class_token = Parameter(initializer(TruncatedNormal(0.02), (1, 1, width)))
        self.positions = Parameter(initializer(TruncatedNormal(0.02), (1, tokens, width)))
        self.dropout = nn.Dropout(p=config.hidden_dropout_prob)

    def construct(self, pixel_values: Tensor) -> Tensor:
        if pixel_values.shape[2:] != self.size:
            raise ValueError(f"The images are {pixel_values.shape[2:]}: resize to {self.size}.")
        x = self.patches(pixel_values)
        batch, width = x.shape[:2]
        x = x.reshape(batch, width, -1).swapaxes(1, 2)
        x = ops.cat((ops.broadcast_to(self.class_token, (batch, 1, width)), x), 1)
        return self.dropout(x + self.positions)


def norm(config: Any) -> nn.LayerNorm:
    return nn.LayerNorm((config.hidden_size,), epsilon=config.layer_norm_eps)


def block(config: Any) -> Block:
    width, dropout = config.hidden_size, config.attention_probs_dropout_prob
    return Block(
        SelfAttention(width, config.num_attention_heads, dropout, qkv_bias=config.qkv_bias),
        FeedForward(width, config.intermediate_size, config.hidden_act),
        lambda: norm(config),
        config.hidden_dropout_prob,
        norm_first=True,
    )


class ViT(nn.Cell):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.embeddings = Embeddings(config)
        self.blocks = nn.CellList([block(config) for _ in range(config.num_hidden_layers)])
        self.norm = norm(config)
        classes = config.num_labels
        self.classifier = nn.Dense(config.hidden_size, classes) if classes else nn.Identity()
        self.loss = ClassificationLoss(config)

    def construct(self, pixel_values: Tensor, labels: Tensor | None = None) -> tuple[Tensor, ...]:
        x = self.embeddings(pixel_values)
        for layer in self.blocks:
            x = layer(x)[0]
        logits = self.classifier(self.norm(x)[:, 0])
        return (logits,) if labels is None else (self.loss(logits, labels), logits)
