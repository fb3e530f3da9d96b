"""Forcing the screen on small inputs, and watching what it leaves to be scored."""

import contextlib
from unittest import mock

import numpy as np

from cupy_rnnt._losses import screening


def forced(screened=True):
    if not screened:
        return contextlib.nullcontext()
    return mock.patch.multiple(screening, FEWEST_TOKENS=0, FEWEST_POSITIONS=0, FEWEST_FRAMES=0)


@contextlib.contextmanager
def rounds_of_scoring():
    """Collect, for each round, the number of rows that each utterance has scored."""
    rounds, score = [], screening._score

    def watched(model, ledger, selection):
        rounds.append(np.diff(selection.ends, prepend=0).tolist())
        score(model, ledger, selection)

    with mock.patch.object(screening, "_score", watched):
        yield rounds


def live_cells(joint):
    return (joint.logit_lengths * (joint.target_lengths + 1)).tolist()
