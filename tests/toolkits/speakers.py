"""Tiny transducers of transformers with their processors: random ones, and one that is wired to hear a code."""

import functools

import numpy as np
import torch
import transformers
from parakeets import KINDS
from vocabularies import converted, sentencepiece_model

from support.device import DEVICE

FRAME = 1280
MUMBLE = 127  # A level at which every class is as likely.
ENCODER = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 16,
    "subsampling_conv_channels": 4,
    "num_mel_bins": 16,
    "initializer_range": 0.3,
}


@functools.cache
def tokenizer():
    return converted(sentencepiece_model())


def transducer(kind, encoder=None, **options):
    torch.manual_seed(0)
    model, config, encoder_config = (getattr(transformers, name) for name in KINDS[kind])
    made = config(
        encoder_config=encoder_config(**ENCODER, **encoder or {}),
        vocab_size=len(tokenizer()),
        blank_token_id=len(tokenizer()) - 1,
        pad_token_id=tokenizer().pad_token_id,
        **{"decoder_hidden_size": 13, "num_decoder_layers": 1, **options},
    )
    family = encoder_config.__name__.removesuffix("EncoderConfig")
    features = getattr(transformers, f"{family}FeatureExtractor")(feature_size=16)
    processor = getattr(transformers, f"{'Nemotron3_5Asr' if kind == 'Prompted' else family}Processor")
    return model(made).to(DEVICE).eval(), processor(features, tokenizer())


def coded(labels):
    """A frame for each label, at a level that names it. 0 is silence."""
    return np.repeat(np.array(labels, np.float32) / 128, FRAME)


def decoder_of_levels(monkeypatch):
    """A TDT that is sure of the label whose level it hears. Only its encoder is a double."""
    classes = len(tokenizer())
    model, processor = transducer("TDT", decoder_hidden_size=classes, durations=[0, 1])
    with torch.no_grad():
        for parameter in (*model.decoder.decoder_projector.parameters(), model.joint.head.bias):
            parameter.zero_()
        model.joint.head.weight.copy_(9 * torch.eye(classes + 2, classes))
        model.joint.head.bias[-1] = 2

    def encode(self, samples):
        heard = (128 * samples[FRAME // 2 :: FRAME]).round().long()
        return (torch.where(heard == 0, classes - 1, heard)[None, :, None] == torch.arange(classes)).float().to(DEVICE)

    monkeypatch.setattr("cupy_rnnt.toolkits._aligner.transformers.Transducer.encode", encode)
    return model, processor
