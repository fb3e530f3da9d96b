"""The comparison of three losses on a new vocabulary, with a tiny random model and made-up prompts."""

import gzip
import runpy
import sys

import numpy as np
import pytest
from parakeets import parakeet, save_with_processor

from benchmarks import convergence, prompts


@pytest.fixture
def root(tmp_path):
    """As Debian's packages lay it out. Any bytes are valid G.722."""
    texts = ["Press 1.", "Goodbye!", "[a beep]", "Press 1 to leave", "Room 101", *(f"Item {c}" for c in "abcdefghijk")]
    (tmp_path / prompts.TRANSCRIPTS).parent.mkdir(parents=True)
    (tmp_path / prompts.SOUNDS).mkdir(parents=True)
    with gzip.open(tmp_path / prompts.TRANSCRIPTS, "wt") as lines:
        for number, text in enumerate(texts):
            print(f"prompt{number}: {text}", file=lines)
            (tmp_path / prompts.SOUNDS / f"prompt{number}.g722").write_bytes(np.random.default_rng(number).bytes(6000))
    return tmp_path


def test_held_out_text_is_nowhere_in_the_training_text(root):
    listed = prompts.read_prompts(root)
    assert [prompt.text for prompt in listed[:4]] == ["press one", "goodbye", "press one to leave", "item a"]
    training, held_out = prompts.split([*listed, *listed[:8]])
    assert held_out and not any(prompt.text in other.text for prompt in held_out for other in training)


def test_it_trains_with_each_loss_and_draws(root, monkeypatch, capsys):
    jobs = []

    def in_this_process(job, options):
        """Importing transformers takes longer than a run."""
        jobs.append(job)
        monkeypatch.setattr(sys, "argv", ["convergence_run", job, *options])
        runpy.run_module("benchmarks.convergence_run", run_name="__main__")

    def run(*options):
        places = f"--root={root}", f"--model={root}/tiny", f"--output={root}/runs", f"--picture={root}/picture.png"
        monkeypatch.setattr(sys, "argv", ["convergence", *places, "--steps=2", "--score-every=1", *options])
        convergence.main()

    save_with_processor(parakeet("TDT"), root / "tiny")
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(convergence, "in_own_process", in_this_process)
    monkeypatch.setattr(convergence, "SEEDS", (0, 1))
    run()
    assert "| CPU seconds |" in capsys.readouterr().out and (root / "picture.png").read_bytes().startswith(b"\x89PNG")
    fused, stored, pruned, exact = (convergence.read_progress(root / f"runs/{loss}_0") for loss in convergence.LOSSES)
    for other in stored, exact:
        assert [point["loss"] for point in fused] == pytest.approx([point["loss"] for point in other], rel=1e-4)
    assert pruned[-1]["share_scored"] < fused[-1]["share_scored"] == 1  # The vocabulary is too small for the screen.
    other_seed = convergence.read_progress(root / "runs" / "fused_1")
    assert other_seed[-1]["first_weights_and_batches"] != fused[-1]["first_weights_and_batches"]

    (root / "runs" / "pruned_1" / "weights.pt").unlink()
    run()
    assert jobs == ["encode", *convergence.LOSSES, *convergence.LOSSES, "encode", "pruned"]
    with pytest.raises(SystemExit, match="other settings"):
        run("--steps=3")
