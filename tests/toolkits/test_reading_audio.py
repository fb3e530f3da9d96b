"""The aligner reads all of an audio or video file, at its own times."""

import io

import av
import numpy as np
import pytest
import soundfile

from cupy_rnnt.toolkits._aligner.reading import is_fit_for_loaders, read_audio


def encoded(seconds, kind, rate=16000, layout="mono"):
    """A file of noise. A FLAC's header has no length."""
    file = io.BytesIO()
    with av.open(file, "w", kind) as container:
        stream = container.add_stream(kind, rate, layout=layout)
        noise = np.random.default_rng(0).normal(0, 0.1, (len(stream.layout.channels), seconds * rate))
        frame = av.AudioFrame.from_ndarray(noise.astype(np.float32), "fltp", layout)
        frame.rate = rate
        container.mux([*stream.encode(frame), *stream.encode(None)])
    content = bytearray(file.getvalue())
    if kind == "flac":
        content[22:26] = bytes(4)  # STREAMINFO's count of samples.
    return bytes(content)


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("joined.mp3", [(3, "mp3"), (3, "mp3")]),
        ("unlike.mp3", [(3, "mp3"), (3, "mp3", 44100, "stereo")]),
        ("streamed.flac", [(6, "flac")]),
    ],
)
def test_all_of_a_file_is_read(tmp_path, name, parts):
    (tmp_path / name).write_bytes(b"".join(encoded(*part) for part in parts))
    samples = read_audio(tmp_path / name, 16000)
    assert len(samples) / 16000 == pytest.approx(6, abs=0.2) and samples[-8000:].std() > 0.02
    assert not is_fit_for_loaders(tmp_path / name, len(samples) / 16000)


def test_all_of_a_variable_rate_mp3_with_no_length_is_read(tmp_path):
    path, noise = tmp_path / "a.mp3", np.random.default_rng(0).normal(0, 0.2, 16000)
    soundfile.write(path, np.concatenate([noise, np.zeros(18 * 16000), noise]), 16000, bitrate_mode="VARIABLE")
    path.write_bytes(b"\xff\xf3" + path.read_bytes().split(b"\xff\xf3", 3)[3])  # The first frame holds the length.
    assert soundfile.info(path).duration < 10  # A guess from the first frame's rate.
    samples = read_audio(path, 16000)
    assert len(samples) / 16000 == pytest.approx(20, abs=0.2) and samples[-8000:].std() > 0.02


def test_sound_that_starts_late_or_has_holes_keeps_the_videos_times(tmp_path):
    with av.open(tmp_path / "a.mkv", "w") as container:
        video, sound = container.add_stream("mpeg4", 25), container.add_stream("pcm_s16le", 16000, layout="mono")
        container.mux([*video.encode(av.VideoFrame(video.width, video.height)), *video.encode(None)])
        for second in (2, 5):
            frame = av.AudioFrame.from_ndarray(np.full((1, 16000), 2**14, np.int16), "s16", "mono")
            frame.rate, frame.pts = 16000, 16000 * second
            container.mux(sound.encode(frame))
    assert read_audio(tmp_path / "a.mkv", 16000)[:, 0].tolist() == np.repeat([0, 0, 0.5, 0, 0, 0.5], 16000).tolist()
