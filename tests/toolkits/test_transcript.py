"""From a transcript to its words and their labels, with real tokenizers."""

import random
import unicodedata

import pytest
import sentencepiece
import tokenizers
import transformers
from parakeets import parakeet
from vocabularies import ENGLISH, JAPANESE, SPECIAL, converted, sentencepiece_model

from cupy_rnnt.toolkits._aligner.asides import find_asides
from cupy_rnnt.toolkits._aligner.transcript import Speller, has_sound, read_transcript
from cupy_rnnt.toolkits._aligner.transformers import Transducer


def reader(tokenizer):
    model = parakeet("TDT")
    model.config.vocab_size, model.config.blank_token_id = len(tokenizer), tokenizer.convert_tokens_to_ids("<blank>")
    processor = transformers.ParakeetProcessor(transformers.ParakeetFeatureExtractor(feature_size=16), tokenizer)
    transducer = Transducer(model, processor, None)
    return lambda text: read_transcript(text, Speller(transducer.tokenize))


def spelling(words):
    return ["".join(token.piece for token in word.tokens).replace("▁", " ").strip() for word in words]


@pytest.fixture(scope="module")
def read():
    return reader(converted(sentencepiece_model()))


def test_numbers_get_the_labels_that_the_model_was_trained_on(read):
    text = "Version 3 was published in June 29, 2007. It cost $1,250"
    words = read(text)
    assert [word.text for word in words] == text.split()
    trained = sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_model()).encode(text)
    assert [token.label for word in words for token in word.tokens] == trained
    assert converted(sentencepiece_model()).encode(text) != trained


@pytest.mark.parametrize(
    ("text", "spelled"),
    [
        ("\u201cDon\u2019t,\u201d (she said); stop…", ["Don't,", "she", "said,", "stop."]),
        ("one—two \u2013 well\u2011known *** \u221234%", ["one two", "", "well-known", "", "-34%"]),
        ("living--enough --- stop ? Is ; <i>dog</i>", ["living enough", "", "stop", "?", "Is", ",", "dog"]),
        ("café cafe\u0301 naïve straße Ñu", ["café", "café", "naive", "strasse", "nu"]),
        ("ﬁve ½ x² \uff11\uff12 sev\xaden", ["five", "1/2", "x2", "12", "seven"]),
        ("Zebra the😀end 😀 Привет", ["zebra", "theend", "", ""]),
        ("<blank> <pad> <unk> <|pnc|> ▁", ["blank", "pad", "unk", "pnc", ""]),
        ("THE DOG, 2 OTTO; the IT dog", ["the", "dog,", "2", "otto,", "the", "IT", "dog"]),
        (f"the{'.' * 16000}a 😀 fox", ["the...a", "", "fox"]),
    ],
    ids=["quotes", "dashes", "typed", "accents", "compatibility", "unknown", "reserved", "capitals", "dots"],
)
def test_words_stay_as_written_and_are_spelled_as_nearly_as_can_be(read, text, spelled):
    words = read(text)
    assert [word.text for word in words] == text.split()
    assert spelling(words) == [word.spelling for word in words] == spelled


@pytest.mark.parametrize(
    ("vocabulary", "text", "spelled"),
    [
        ("κύριοσ Σ", "κύριος", "κύριοσ"),
        ("isk IS", "\u0131ş\u0131k", "isik"),
        ("ÉTE", "été", "ÉTÉ"),
        ("ශ්\u200dරී", "ශ්\u200dරී", "ශ්\u200dරී"),
        ("می\u200cروم", "می\u200cروم", "می\u200cروم"),
        ("میروم", "می\u200cروم", "میروم"),
    ],
    ids=["sigma", "dotless", "capitals only", "joiner", "non-joiner", "unknown joiner"],
)
def test_other_alphabets_keep_their_own_spelling(vocabulary, text, spelled):
    model = sentencepiece_model(vocabulary, normalization_rule_name="nfkc")
    [word] = reader(converted(model))(text)
    assert word.spelling == spelled
    assert [token.label for token in word.tokens] == sentencepiece.SentencePieceProcessor(model_proto=model).encode(
        spelled
    )


@pytest.mark.parametrize(
    ("text", "asides"),
    [
        ("**Anna:** Hi. BOB SMITH: Hello, Anna.", ["**Anna:**", "BOB SMITH:"]),
        ("0:07 Speaker 2\r\nHi [sic]. *laughs*", ["0:07", "Speaker 2", "[sic].", "*laughs*"]),
        ("Anna Smith\n00:01\nHello there.", ["Anna Smith", "00:01"]),
        ("张三\uff1a你好\uff08笑声\uff09", ["张三\uff1a", "\uff08笑声\uff09"]),
        ("Q.  Where?\nMr. SMITH. Here.\nAnna - No.\nBob Lee\tYes.", ["Q.", "Mr. SMITH.", "Anna -", "Bob Lee"]),
        ("12   COURT:  Yes.\n1.50\t2.25\tNo.\n00;01;02;03 So.", ["12", "COURT:", "1.50", "2.25", "00;01;02;03"]),
        ("0:01.5,0:02.5\nNo.\n0:03 - 0:04 So.\n0:05 --> 0:06", ["0:01.5,0:02.5", "0:03 - 0:04", "0:05 --> 0:06"]),
        ("Speaker\xa02: No.\nLéa\u202f: Oui.", ["Speaker\xa02:", "Léa\u202f:"]),
        ("SHE HAD YOUR\nDARK SUIT. IN\nWATER", []),
        ("Yes. It was\n12 o'clock - or so.", []),
        ("Apple\nPear\nPlum", []),
        ("my friend(s) saw <i>it</i> at\nhttps://example.org", []),
    ],
)
def test_what_looks_like_an_aside(text, asides):
    assert [text[aside.start : aside.stop] for aside in find_asides(text)] == asides


def test_emoji_have_no_sound():
    assert not any(map(has_sound, ["\u2764\ufe0f", "😀", "👩\u200d👧"])) and has_sound("\u093e")


def test_every_kind_of_space_separates(read):
    words = read("\ufeffone\r\ntwo\xa0the\tdog\u2028fox\x0cis\u200bin\x1a")
    assert [word.text for word in words] == ["one", "two", "the", "dog", "fox", "is", "in"]
    assert read(" \r\n\ufeff") == []


@pytest.mark.parametrize("case", [str.lower, str.upper])
@pytest.mark.parametrize("options", [{}, {"byte_fallback": True, "size": 320}], ids=["unknown", "bytes"])
def test_a_vocabulary_of_one_case_without_punctuation_or_digits(case, options):
    letters = "".join(character for character in ENGLISH if character.isalpha() or character in " '\n")
    words = reader(converted(sentencepiece_model(case(letters), **options)))("Don\u2019t, well-known DOG: 2007.")
    assert spelling(words) == [case("don't"), case("well known"), case("dog"), ""]


def test_text_without_spaces_is_cut_where_the_models_pieces_end():
    read = reader(converted(sentencepiece_model(f"{JAPANESE}\ndog", size=16)))
    words = read("「東京」は大きい。東京に猫dog行く")
    assert [word.text for word in words] == [
        "「東京」",
        "は",
        "大",
        "き",
        "い。",
        "東京",
        "に",
        "猫",
        "dog",
        "行",
        "く",
    ]
    assert spelling(words) == ["東京", "は", "大", "き", "い。", "東京", "に", "", "dog", "行", "く"]


def test_a_vocabulary_of_whole_words_and_an_added_letter():
    labels = {piece: label for label, piece in enumerate(["<unk>", "one", "<pad>", "two", ","])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(labels, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.ParakeetTokenizer(tokenizer_object=backend, **SPECIAL)
    tokenizer.add_tokens(["ŋ"])
    words = reader(tokenizer)('"One," two! three ŋ')
    assert [[token.label for token in word.tokens] for word in words] == [[1, 4], [3], [], [6]]


def test_any_text_comes_back_whole():
    read = reader(converted(sentencepiece_model(f"{ENGLISH}\n{JAPANESE}", size=110)))
    rng = random.Random(0)
    odd = [chr(code) for code in range(0x80, 0x10000, 7)]
    odd = [character for character in odd if not character.isspace() and unicodedata.category(character) != "Cc"]
    for _ in range(300):
        text = "".join(rng.choice(rng.choice([odd, ENGLISH, JAPANESE])) for _ in range(30))
        words = read(text)
        assert "".join(word.text for word in words) == "".join(text.replace("\u200b", "").replace("\ufeff", "").split())
        assert all(text.startswith(word.text, word.offset) for word in words)
        assert not any(token.piece.startswith("<") for word in words for token in word.tokens)
