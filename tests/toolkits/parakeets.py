"""Tiny Parakeet and Nemotron models and their batches."""

import peft
import tokenizers
import torch
import transformers
from fusing import JOINT_WIDTH

from support.device import DEVICE

BLANK, PAD = 10, 2
PIECES = ["<unk>", "zero", "<pad>", "one", "two", "three", "four", "five", "six", "seven", "<blank>"]

# Each kind's model, its configuration and its encoder's.
KINDS = {
    "RNNT": ("ParakeetForRNNT", "ParakeetRNNTConfig", "ParakeetEncoderConfig"),
    "TDT": ("ParakeetForTDT", "ParakeetTDTConfig", "ParakeetEncoderConfig"),
    "Streaming": ("NemotronAsrStreamingForRNNT", "NemotronAsrStreamingConfig", "NemotronAsrStreamingEncoderConfig"),
    "Prompted": ("Nemotron3_5AsrForRNNT", "Nemotron3_5AsrConfig", "NemotronAsrStreamingEncoderConfig"),
}


def parakeet(kind, **options):
    torch.manual_seed(0)
    model_class, config_class, encoder_config_class = (getattr(transformers, name) for name in KINDS[kind])
    if kind == "Prompted":
        options = {"num_prompts": 3, "prompt_intermediate_size": 8, "default_prompt_id": 1, **options}
    encoder = encoder_config_class(
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        subsampling_conv_channels=4,
        num_mel_bins=16,
        layerdrop=0.0,
        initializer_range=0.3,
    )
    config = config_class(
        encoder_config=encoder,
        vocab_size=BLANK + 1,
        blank_token_id=BLANK,
        pad_token_id=PAD,
        decoder_hidden_size=JOINT_WIDTH,
        num_decoder_layers=1,
        **options,
    )
    model = model_class(config)
    model.generation_config.decoder_start_token_id = BLANK
    model.generation_config.suppress_tokens = list(range(BLANK + 1, model.joint.head.out_features)) or None
    return model.to(DEVICE)


def save_with_processor(model, folder):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({piece: n for n, piece in enumerate(PIECES)}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    special = {"unk_token": "<unk>", "pad_token": "<pad>", "extra_special_tokens": ["<blank>"]}
    tokenizer = transformers.ParakeetTokenizer(tokenizer_object=words, **special)
    processor = transformers.ParakeetProcessor(transformers.ParakeetFeatureExtractor(feature_size=16), tokenizer)
    processor.save_pretrained(folder)
    model.save_pretrained(folder)


def with_lora(model, **options):
    """The adapters start away from zero, so that both of their halves get a gradient."""
    torch.manual_seed(0)
    options = {"r": 2, "target_modules": "all-linear", "init_lora_weights": False, **options}
    return peft.get_peft_model(model, peft.LoraConfig(**options))


def batch(kind):
    padding = BLANK if kind == "RNNT" else PAD
    labels = torch.tensor([[3, 4, 5, 3], [6, 7, padding, padding], [9, 8, 1, padding], [4, padding, padding, padding]])
    inputs = {
        "input_features": torch.randn(4, 72, 16, generator=torch.Generator().manual_seed(0)),
        "attention_mask": (torch.arange(72) < torch.tensor([[60], [41], [64], [30]])).long(),
        "decoder_input_ids": torch.nn.functional.pad(labels, (1, 0), value=BLANK),
        "labels": labels,
    }
    return {name: tensor.to(DEVICE) for name, tensor in inputs.items()}
