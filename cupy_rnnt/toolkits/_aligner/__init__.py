"""From a recording and its transcript to timed words, subtitles and segments to train on."""
