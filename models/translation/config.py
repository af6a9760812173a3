"""The config that the translation Transformer and its reference share."""

from dataclasses import dataclass


@dataclass
class TranslationConfig:
    """One vocabulary serves both languages, and each has its own embeddings."""

    vocab_size: int = 32000
    width: int = 512
    heads: int = 8
    encoder_layers: int = 6
    decoder_layers: int = 6
    inner: int = 2048
    max_position_embeddings: int = 1024
    dropout: float = 0.1
    activation: str = "relu"
    epsilon: float = 1e-5
    norm_first: bool = False
    batch_first: bool = False
    """The layout inside. The models' arguments and logits always have the batch first."""

    def transformer_arguments(self) -> dict[str, object]:
        """Both frameworks' ``nn.Transformer`` take these."""
        return {
            "d_model": self.width,
            "nhead": self.heads,
            "num_encoder_layers": self.encoder_layers,
            "num_decoder_layers": self.decoder_layers,
            "dim_feedforward": self.inner,
            "dropout": self.dropout,
            "activation": self.activation,
            "layer_norm_eps": self.epsilon,
            "batch_first": self.batch_first,
            "norm_first": self.norm_first,
        }
