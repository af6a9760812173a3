"""The building blocks that the ports share."""

from .attention import BLOCKED, CrossAttention, Pair, SelfAttention, attention_bias
from .language import Cache, CausalLM, cached_length, look_up, output_head, positions_after
from .layers import ACTIVATIONS, Block, FeedForward, RMSNorm, activation_named
from .losses import ClassificationLoss, cross_entropy
from .rotary import Rotary

__all__ = [
    "ACTIVATIONS",
    "BLOCKED",
    "Block",
    "Cache",
    "CausalLM",
    "ClassificationLoss",
    "CrossAttention",
    "FeedForward",
    "Pair",
    "RMSNorm",
    "Rotary",
    "SelfAttention",
    "activation_named",
    "attention_bias",
    "cached_length",
    "cross_entropy",
    "look_up",
    "output_head",
    "positions_after",
]
