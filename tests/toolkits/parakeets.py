"""Tiny Parakeet models and their batches."""

import peft
import torch
import transformers
from fusing import JOINT_WIDTH

BLANK, PAD = 10, 2


def parakeet(kind, **options):
    torch.manual_seed(0)
    encoder = transformers.ParakeetEncoderConfig(
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        subsampling_conv_channels=4,
        num_mel_bins=16,
        layerdrop=0.0,
        initializer_range=0.3,
    )
    config = getattr(transformers, f"Parakeet{kind}Config")(
        encoder_config=encoder,
        vocab_size=BLANK + 1,
        blank_token_id=BLANK,
        pad_token_id=PAD,
        decoder_hidden_size=JOINT_WIDTH,
        num_decoder_layers=1,
        **options,
    )
    model = getattr(transformers, f"ParakeetFor{kind}")(config)
    model.generation_config.decoder_start_token_id = BLANK
    model.generation_config.suppress_tokens = list(range(BLANK + 1, model.joint.head.out_features)) or None
    return model


def with_lora(model, **options):
    """The adapters start away from zero, so that both of their halves get a gradient."""
    torch.manual_seed(0)
    options = {"r": 2, "target_modules": "all-linear", "init_lora_weights": False, **options}
    return peft.get_peft_model(model, peft.LoraConfig(**options))


def batch(kind):
    padding = BLANK if kind == "RNNT" else PAD
    labels = torch.tensor([[3, 4, 5, 3], [6, 7, padding, padding], [9, 8, 1, padding], [4, padding, padding, padding]])
    return {
        "input_features": torch.randn(4, 72, 16, generator=torch.Generator().manual_seed(0)),
        "attention_mask": (torch.arange(72) < torch.tensor([[60], [41], [64], [30]])).long(),
        "decoder_input_ids": torch.nn.functional.pad(labels, (1, 0), value=BLANK),
        "labels": labels,
    }
