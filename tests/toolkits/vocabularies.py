"""Small tokenizers, trained and converted as the published models' are."""

import io

import sentencepiece
import tokenizers
import transformers
from sentencepiece import sentencepiece_model_pb2

ENGLISH = """The quick brown fox jumps over the lazy dog. Don't stop, she said. Version three was published in June.
It cost $1,250, or 34% of 6789. Is the café well-known? One, two, seven and/or eight!"""
JAPANESE = "東京は東京。大きい東京に行く。"
SPECIAL = {"unk_token": "<unk>", "pad_token": "<pad>", "extra_special_tokens": ["<blank>"]}


def sentencepiece_model(text=ENGLISH, size=80, **options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(text.splitlines()),
        model_writer=model,
        **{"model_type": "bpe", "vocab_size": size, "character_coverage": 1.0, "bos_id": -1, "eos_id": -1, **options},
        split_digits=True,
        hard_vocab_limit=False,
        minloglevel=2,
    )
    return model.getvalue()


def converted(model):
    """For transformers, with the digits and a control token among the added tokens, as Parakeet's has them."""
    proto = sentencepiece_model_pb2.ModelProto.FromString(model)
    labels = {piece.piece: label for label, piece in enumerate(proto.pieces)}
    halves = ((piece[:cut], piece[cut:]) for piece in labels for cut in range(1, len(piece)))
    merges = [(left, right) for left, right in halves if left in labels and right in labels]
    labels |= {piece: len(labels) + n for n, piece in enumerate(["<|pnc|>", "<en-US>", "<pad>"])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(labels, merges, unk_token="<unk>", byte_fallback=True))
    backend.normalizer = tokenizers.normalizers.Sequence(
        [
            tokenizers.normalizers.Precompiled(proto.normalizer_spec.precompiled_charsmap),
            tokenizers.normalizers.Strip(left=False),
        ]
    )
    backend.pre_tokenizer, backend.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    backend.add_tokens([piece for piece in labels if piece.isdigit() or piece == "<|pnc|>"])
    return transformers.ParakeetTokenizer(tokenizer_object=backend, **SPECIAL)
