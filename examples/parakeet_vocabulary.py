"""Change the vocabulary of transformers' Parakeet, which has no ``resize_token_embeddings``.

The predictor's embedding has a row for each token, the blank included. The joiner's output layer has the same rows,
and then, for TDT, a row for each duration.
"""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from typing import Any

import tokenizers
import torch
from speech_data import DataError
from torch import Tensor, nn
from transformers import ParakeetProcessor, ParakeetTokenizer


def labels_of(text: str, tokenizer: Any) -> list[int]:
    """Return the text's labels. A "<blank>" or "<unk>" in a transcript is spelled out, like any other text."""
    return tokenizer(text, add_special_tokens=False, split_special_tokens=True).input_ids


def add_characters(model: Any, processor: Any, texts: Sequence[str]) -> tuple[Any, list[str]]:
    """Give the model a token for each character that it cannot write. Return the new processor, and the characters.

    Every old token keeps its number and its weights.
    """
    settings = json.loads(processor.tokenizer.backend_tokenizer.to_str())
    vocabulary = settings["model"]["vocab"]
    if not isinstance(vocabulary, dict):
        raise DataError(f"cannot add characters to a {settings['model']['type']} tokenizer. Pass --new-tokenizer.")
    # An "added token" is cut out of the text first, and what follows it starts a new word. Parakeet's digits are such
    # tokens, which turns "1,250" into "1 ,250". So they, and the new characters, become ordinary tokens.
    vocabulary |= {token["content"]: token["id"] for token in settings["added_tokens"]}
    settings["added_tokens"] = [token for token in settings["added_tokens"] if token["special"]]
    tokenizer = _tokenizer_like(processor.tokenizer, settings)

    # The model could not learn text that its normaliser rewrites, as Parakeet's does Chinese commas and a Thai vowel.
    normalizer = tokenizer.backend_tokenizer.normalizer
    if normalizer and any(normalizer.normalize_str(text) != text for text in texts):
        settings["normalizer"] = {"type": "NFC"}
        tokenizer = _tokenizer_like(processor.tokenizer, settings)

    unwritable = _unwritable(texts, tokenizer)
    characters = sorted(set("".join(unwritable)) - set(vocabulary) - {" "})
    tokens = model.config.vocab_size
    vocabulary |= {character: tokens + index for index, character in enumerate(characters)}
    tokenizer = _tokenizer_like(processor.tokenizer, settings)
    _check(texts, tokenizer, "Pass --new-tokenizer, or change that text.")

    _rebuild_layers(model, [[token] for token in range(tokens)] + [[] for _ in characters])
    return _processor_with(tokenizer, processor), characters


def replace_tokenizer(model: Any, processor: Any, texts: Sequence[str], held_out: Sequence[str], size: int) -> Any:
    """Train a BPE tokenizer of about ``size`` tokens, and give the model layers for it. Return the new processor.

    The held-out text adds only its characters.
    """
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    backend.normalizer, backend.decoder = tokenizers.normalizers.NFC(), tokenizers.decoders.Metaspace()
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(
        [tokenizers.pre_tokenizers.Metaspace(), tokenizers.pre_tokenizers.Punctuation()]
    )
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=["<unk>", "<pad>"],
        initial_alphabet=sorted(set("".join(held_out)) - {" "}),
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    backend.add_special_tokens([processor.blank_token])
    tokenizer = ParakeetTokenizer(tokenizer_object=backend, unk_token="<unk>", pad_token="<pad>")
    _check([*texts, *held_out], tokenizer, "Change that text.")

    # A token starts from the old tokens that spell it, which keeps much of what the model knows.
    old, sources = processor.tokenizer, []
    for piece in tokenizer.convert_ids_to_tokens(range(len(tokenizer))):
        spelling = [token.id for token in old.backend_tokenizer.model.tokenize(piece)]
        sources.append([] if old.unk_token_id in spelling else spelling)
    blank = tokenizer.convert_tokens_to_ids(processor.blank_token)
    sources[blank] = [model.config.blank_token_id]
    sources[tokenizer.unk_token_id] = sources[tokenizer.pad_token_id] = list(range(model.config.vocab_size))
    _rebuild_layers(model, sources)

    model.config.blank_token_id = model.decoder.blank_token_id = model.generation_config.decoder_start_token_id = blank
    model.config.pad_token_id = model.generation_config.pad_token_id = tokenizer.pad_token_id
    model.generation_config.eos_token_id = tokenizer.pad_token_id
    return _processor_with(tokenizer, processor)


@torch.no_grad()
def _rebuild_layers(model: Any, sources: list[list[int]]) -> None:
    """Make a new embedding and output layer. Each token's rows are the mean of the old rows that its source lists.

    A token with no source gets a random embedding, and a logit a little below the blank's. So decoding does not write
    it yet, but soon can: an average token's logit lies some 30 below the best, which would take thousands of steps.
    """
    old_tokens, tokens, head = model.config.vocab_size, len(sources), model.joint.head
    unknown = [token for token, source in enumerate(sources) if not source]

    def token_rows(old: Tensor) -> Tensor:
        return torch.stack([old[source or [model.config.blank_token_id]].mean(dim=0) for source in sources])

    embedding, bias = token_rows(model.decoder.embedding.weight), token_rows(head.bias)
    embedding[unknown] = torch.randn_like(embedding[unknown]) * model.decoder.embedding.weight.std()
    bias[unknown] -= math.log(len(unknown) + 1)  # Together, they are less likely than the blank.
    model.decoder.embedding = nn.Embedding.from_pretrained(embedding, freeze=False)
    head.weight = nn.Parameter(torch.cat([token_rows(head.weight), head.weight[old_tokens:]]))
    head.bias = nn.Parameter(torch.cat([bias, head.bias[old_tokens:]]))
    head.out_features = len(head.weight)

    model.config.vocab_size = model.joint.vocab_size = tokens
    # Without this, decoding would take a duration for a token, or never write the first new tokens.
    model.generation_config.suppress_tokens = list(range(tokens, head.out_features)) or None


def _unwritable(texts: Sequence[str], tokenizer: Any) -> list[str]:
    """Return the texts that do not come back from their labels."""
    return [text for text in texts if tokenizer.backend_tokenizer.decode(labels_of(text, tokenizer)) != text]


def _check(texts: Sequence[str], tokenizer: Any, fix: str) -> None:
    if unwritable := _unwritable(texts, tokenizer):
        written = tokenizer.decode(labels_of(unwritable[0], tokenizer), group_tokens=False)
        raise DataError(f"the tokenizer writes {unwritable[0]!r} as {written!r}. {fix}")


def _tokenizer_like(old: Any, settings: dict[str, Any]) -> Any:
    backend = tokenizers.Tokenizer.from_str(json.dumps(settings))
    return ParakeetTokenizer(tokenizer_object=backend, **old.special_tokens_map)


def _processor_with(tokenizer: Any, old: Any) -> Any:
    return ParakeetProcessor(old.feature_extractor, tokenizer, old.blank_token, old.decoder_type)
