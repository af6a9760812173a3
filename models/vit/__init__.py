"""The ViT port's declaration."""

from transformers import ViTConfig, ViTForImageClassification

import parity

from .model import ViT

PORT = parity.Port(
    "vit",
    reference=ViTForImageClassification,
    port=ViT,
    config=ViTConfig(
        hidden_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        intermediate_size=224,
        image_size=32,
        patch_size=8,
        num_labels=10,
    ),
    inputs=parity.Text(labels=True),  # for this reference, seeded images
    pretrained="google/vit-base-patch16-224",
)
