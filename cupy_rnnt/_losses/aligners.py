"""The operations that give best paths."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from cupy_rnnt._core.interfaces import Array, Backend, Lattice
from cupy_rnnt._core.options import Options, changed
from cupy_rnnt._core.paths import path_results, piece_results
from cupy_rnnt._core.problem import Problem
from cupy_rnnt._core.specs import Specs
from cupy_rnnt._losses import fused, screening, search, stored
from cupy_rnnt._losses.chunks import JointModel
from cupy_rnnt._losses.operation import Buffers, Operation, execute


def _check_gaps(specs: Specs, problem: Problem) -> None:
    """Where the targets and the logits are padded to different widths, either will do."""
    shapes = [(problem.batch, labels + 1) for labels in (problem.target_columns, problem.max_labels)]
    if "gaps" in specs and specs["gaps"].shape not in shapes and (problem.batch or specs["gaps"].shape != (0, 0)):
        raise ValueError(
            f"gaps must have shape [B, U + 1] = {shapes[0]}; got {specs['gaps'].shape}. It has a flag for the place "
            "before each label, and one for the place after the last."
        )


def _check(specs: Specs, options: Options) -> None:
    stored.check(specs, options)
    _check_gaps(specs, PATHS.describe(specs, options))


def _needed_bytes(backend: Backend[Array, Lattice], problem: Problem) -> int:
    return backend.ctc_path_bytes(problem) if problem.graph.ctc else backend.lattice_bytes(problem, False)


def _paths(backend: Backend[Array, Lattice], problem: Problem, buffers: Buffers[Array]) -> None:
    if problem.graph.ctc:
        backend.ctc_paths(problem, buffers.inputs, buffers.results)
        return
    lattice = backend.lattice(problem, buffers.inputs)
    backend.score(lattice, buffers.inputs["logits"])
    backend.best_paths(lattice, buffers.results, is_swept=False)


def _check_joint(specs: Specs, options: Options) -> None:
    fused.check(specs, options)
    _check_gaps(specs, JOINT_PATHS.describe(specs, options))
    if options.piece_frames and "band_starts" in specs:
        raise ValueError(
            f"piece_frames={options.piece_frames} and band_starts cannot go together, since the search chooses its own "
            "cells. Leave out band_starts and band_width, or else piece_frames."
        )


def _joint_needed_bytes(backend: Backend[Array, Lattice], problem: Problem) -> int:
    """Each batch of pieces answers for its own lattice."""
    return search.rough_bytes(problem) if problem.options.piece_frames else fused.needed_bytes(backend, problem)


def _joint_advice(problem: Problem) -> str:
    if problem.options.piece_frames:
        return "This is the search's rough path, which spans a whole utterance, however small the pieces are."
    return "With piece_frames, such as 256, the search is in pieces, and its memory grows only with the length."


def _joint_paths(backend: Backend[Array, Lattice], problem: Problem, buffers: Buffers[Array]) -> None:
    if problem.options.piece_frames:
        _search(backend, problem, buffers)
        return
    model, is_screened = JointModel(backend, problem, buffers), screening.can_pay(problem)
    ledger = fused.open_ledger(model, buffers)
    if is_screened:
        screening.score_until_certified(model, ledger, screening.PATH_TOLERANCE, best=True)
    else:
        screening.score_everything(model, ledger)
    backend.best_paths(ledger.lattice, buffers.results, is_swept=is_screened)


def _search(backend: Backend[Array, Lattice], problem: Problem, buffers: Buffers[Array]) -> None:
    options = changed(problem.options, piece_frames=0, check=False)

    def align(given: Mapping[str, Array], is_inner: bool) -> Mapping[str, Array]:
        return execute(_INNER_PIECES if is_inner else _LAST_PIECES, backend, given, options).results

    found = search.Search(backend, problem, buffers)
    found.run(align)
    found.write(buffers.results)


PATHS: Operation[Problem] = replace(
    stored.OCCUPANCY,
    name="paths",
    inputs=(*stored.OCCUPANCY.inputs, "gaps"),
    outputs=("frames", "scores", "durations", "label_scores"),
    check=_check,
    results=path_results,
    run=_paths,
    needed_bytes=_needed_bytes,
    returns_lattice=False,
)
JOINT_PATHS: Operation[Problem] = replace(
    fused.OCCUPANCY,
    name="joint_paths",
    inputs=(*fused.OCCUPANCY.inputs, "gaps"),
    outputs=PATHS.outputs,
    check=_check_joint,
    results=path_results,
    run=_joint_paths,
    needed_bytes=_joint_needed_bytes,
    advice=_joint_advice,
    returns_lists=False,
)
_LAST_PIECES = replace(
    JOINT_PATHS, results=piece_results, advice=lambda _: "These are pieces: a smaller piece_frames helps too."
)
_INNER_PIECES = replace(
    _LAST_PIECES, describe=lambda specs, options: JOINT_PATHS.describe(specs, options)._replace(open_end=True)
)

# Programs that users have saved call these, which take no gaps and return fewer results.
RELEASED = (
    replace(PATHS, name="align", inputs=PATHS.inputs[:-1], outputs=("frames", "scores"), waits="always"),
    replace(PATHS, name="alignment", inputs=PATHS.inputs[:-1], outputs=PATHS.outputs[:-1]),
    replace(JOINT_PATHS, name="joint_alignment", inputs=JOINT_PATHS.inputs[:-1], outputs=PATHS.outputs[:-1]),
)
