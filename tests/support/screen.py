"""Forcing the screen on small inputs, and watching what it leaves to be scored."""

import contextlib
from unittest import mock

from cupy_rnnt._losses import screening


def forced():
    return mock.patch.multiple(screening, FEWEST_TOKENS=0, FEWEST_POSITIONS=0, FEWEST_FRAMES=0)


@contextlib.contextmanager
def rounds_of_scoring():
    """Collect, for each round, the number of rows that each utterance has scored."""
    rounds, settle = [], screening.settle

    def watched(problem, tally, most_doubt, score):
        def counted(marks, counts):
            rounds.append(counts.sum(axis=1).astype(int).tolist())
            return score(marks, counts)

        return settle(problem, tally, most_doubt, counted)

    with mock.patch.object(screening, "settle", watched):
        yield rounds


def live_cells(joint):
    return (joint.logit_lengths * (joint.target_lengths + 1)).tolist()
