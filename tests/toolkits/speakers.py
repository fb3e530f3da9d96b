"""Tiny models of transformers with their processors: random ones, and two that are wired to hear a code."""

import functools
import json

import numpy as np
import sentencepiece
import torch
import transformers
from parakeets import KINDS
from vocabularies import converted, sentencepiece_model

from cupy_rnnt.toolkits._aligner.transformers import Ctc, Transducer
from support.device import DEVICE

SPLITTER = sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_model())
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


def parakeet_ctc():
    torch.manual_seed(0)
    encoder = transformers.ParakeetEncoderConfig(**ENCODER)
    size = len(tokenizer())
    config = transformers.ParakeetCTCConfig(encoder_config=encoder, vocab_size=size, pad_token_id=size - 1)
    processor = transformers.ParakeetProcessor(transformers.ParakeetFeatureExtractor(feature_size=16), tokenizer())
    return transformers.ParakeetForCTC(config).to(DEVICE).eval(), processor


def wav2vec2(folder, letters, family="Wav2Vec2"):
    """``letters`` is the alphabet. For MMS it is a dict, with one for each language."""

    def labels(alphabet):
        return {piece: label for label, piece in enumerate(["<pad>", "<s>", "</s>", "<unk>", "|", *alphabet])}

    torch.manual_seed(0)
    is_mms = isinstance(letters, dict)
    vocabulary = {name: labels(alphabet) for name, alphabet in letters.items()} if is_mms else labels(letters)
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    own = transformers.Wav2Vec2CTCTokenizer(folder / "vocab.json", target_lang=next(iter(letters)) if is_mms else None)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    adapters = {"adapter_attn_dim": 4, "do_stable_layer_norm": True, "feat_extract_norm": "layer"} if is_mms else {}
    config = getattr(transformers, f"{family}Config")(
        **sizes, **adapters, conv_dim=[4] * 7, vocab_size=len(own.encoder), initializer_range=0.5
    )
    features = transformers.Wav2Vec2FeatureExtractor(return_attention_mask=is_mms)
    model = getattr(transformers, f"{family}ForCTC")(config)
    return model.to(DEVICE).eval(), transformers.Wav2Vec2Processor(features, own)


def spoken(words, labels):
    """Add the words to a recording's labels, and return their times."""
    times = []
    for word in words:
        start = len(labels)
        labels += SPLITTER.encode(word)
        times.append((0.08 * start, 0.08 * len(labels)))
        labels += [0]
    return times


def coded(labels):
    """A frame for each label, at a level that names it. 0 is silence."""
    return np.repeat(np.array(labels, np.float32) / 128, FRAME)


def levels(samples):
    """One-hot frames [1, T, classes], in which the last class is the blank."""
    heard, classes = (128 * samples[FRAME // 4 :: FRAME]).round().long(), len(tokenizer())
    return (torch.where(heard == 0, classes - 1, heard)[None, :, None] == torch.arange(classes)).float().to(DEVICE)


def decoder_of_levels(monkeypatch, kind="TDT", encode=levels):
    """A model that is sure of the label whose level it hears. Only its encoder is a double."""
    if kind == "CTC":
        monkeypatch.setattr(Ctc, "encode", lambda _, samples: 9 * encode(samples))
        return parakeet_ctc()
    classes = len(tokenizer())
    model, processor = transducer("TDT", decoder_hidden_size=classes, durations=[0, 1])
    with torch.no_grad():
        for parameter in (*model.decoder.decoder_projector.parameters(), model.joint.head.bias):
            parameter.zero_()
        model.joint.head.weight.copy_(9 * torch.eye(classes + 2, classes))
        model.joint.head.bias[-1] = 2
    monkeypatch.setattr(Transducer, "encode", lambda _, samples: encode(samples))
    return model, processor
