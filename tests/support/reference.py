"""Slow float64 definitions of the transducer losses, which share no code with the package."""

import itertools
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from cupy_rnnt import TDT, MultiBlank


class Batch(NamedTuple):
    """The positional arguments of a loss."""

    logits: np.ndarray
    targets: np.ndarray
    logit_lengths: np.ndarray
    target_lengths: np.ndarray


class Expected(NamedTuple):
    losses: np.ndarray  # [B]
    grad: np.ndarray  # Of the losses' sum, shaped like the logits.
    scores: np.ndarray  # [B], of the best paths.
    frames: np.ndarray  # [B, U], of the best paths.
    durations: np.ndarray  # [B, U], of their labels' arcs.
    label_scores: np.ndarray  # [B, U], of their labels.
    occupancy: np.ndarray  # [B, T, U + 1]


class _Arc(NamedTuple):
    end: tuple[int, int]
    uses: list[tuple[int, int]]  # The (label position, class) pairs that it scores. Its own token is first.
    bonus: float


def _token_count(classes, topology):
    return classes - len(topology.durations) if isinstance(topology, TDT) else classes


def _arcs(t, u, frames, labels, blank, tokens, topology, delay_penalty):
    """The arcs that leave node (t, u) and stay in the lattice."""
    if t >= frames:
        return []
    bonus = -getattr(topology, "sigma", 0.0)
    label_bonus = bonus + delay_penalty * ((frames - 1) / 2 - t)
    arcs = []
    if isinstance(topology, TDT):
        for i, duration in enumerate(topology.durations):
            if duration > 0 and t + duration <= frames:
                arcs.append(_Arc((t + duration, u), [(u, blank), (u, tokens + i)], bonus))
            if u < len(labels) and t + duration < frames:
                arcs.append(_Arc((t + duration, u + 1), [(u, labels[u]), (u, tokens + i)], label_bonus))
        return arcs
    arcs.append(_Arc((t + 1, u), [(u, blank)], bonus))
    if isinstance(topology, MultiBlank):
        for i, duration in enumerate(topology.durations):
            if t + duration <= frames:
                arcs.append(_Arc((t + duration, u), [(u, blank - 1 - i)], bonus))
    if u < len(labels):
        step = 1 if topology in ("modified", "constrained") else 0
        extra = [(u + 1, blank)] if topology == "constrained" else []
        arcs.append(_Arc((t + step, u + 1), [(u, labels[u]), *extra], label_bonus))
    return arcs


def _log_softmax(rows):
    top = rows.max(-1, keepdims=True)
    shifted = rows - np.where(top == -np.inf, 0, top)
    total = np.exp(shifted).sum(-1, keepdims=True)
    return shifted - np.log(np.where(total == 0, 1, total))


def _paths(log_probs, node, goal, arcs_from):
    """Yield (score, steps) for each possible path from a node. A step is its source and its arc."""
    if node == goal:
        yield 0.0, ()
    for arc in arcs_from(*node):
        score = arc.bonus + sum(log_probs[node[0], u, v] for u, v in arc.uses)
        if score > -np.inf:
            for rest, steps in _paths(log_probs, arc.end, goal, arcs_from):
                yield score + rest, ((node, arc), *steps)


def _preference(path):
    """The best score; then, walking back from the end, a blank before a label and a short arc before a long."""
    score, steps = path
    return -score, [(arc.end[1] - u, arc.end[0] - t) for (t, u), arc in reversed(steps)]


def _enumerate(cells, labels, blank, topology, from_log_probs, fastemit_lambda, delay_penalty, clamp, gaps):
    """One utterance, from its [T, U + 1, V] live cells, and the score of passing each of them in a gap."""
    frames, tokens = len(cells), _token_count(cells.shape[-1], topology)
    heads = [slice(tokens), slice(tokens, None)] if tokens < cells.shape[-1] else [slice(None)]
    log_probs = cells if from_log_probs else np.concatenate([_log_softmax(cells[..., head]) for head in heads], -1)

    def arcs_from(t, u):
        gap = [_Arc((t + 1, u), [], gaps[t, u])] if t < frames else []
        return gap + _arcs(t, u, frames, labels, blank % tokens, tokens, topology, delay_penalty)

    paths = list(_paths(log_probs, (0, 0), (frames, len(labels)), arcs_from))
    if not paths:
        return Expected(np.inf, np.zeros(cells.shape), -np.inf, -1, -1, -np.inf, 0)
    best_score, best_steps = min(paths, key=_preference)
    total = sum(np.exp(score - best_score) for score, _ in paths)
    counts, label_counts = np.zeros(cells.shape), np.zeros(cells.shape)
    for score, steps in paths:
        posterior = np.exp(score - best_score) / total
        for (t, u), arc in steps:
            for position, v in arc.uses:
                counts[t, position, v] += posterior
            if arc.end[1] > u:
                label_counts[t, u, labels[u]] += posterior
    weights = counts + fastemit_lambda * label_counts
    grad = -weights
    if not from_log_probs:
        for head in heads:
            grad[..., head] += np.exp(log_probs[..., head]) * weights[..., head].sum(-1, keepdims=True)
    if clamp is not None:
        grad[..., :tokens] = grad[..., :tokens].clip(-clamp, clamp)
    emitted = [t for (t, u), arc in best_steps if arc.end[1] > u]
    taken = [arc.end[0] - t for (t, u), arc in best_steps if arc.end[1] > u]
    heard = [log_probs[t, u, label] for u, (t, label) in enumerate(zip(emitted, labels, strict=True))]
    return Expected(-best_score - np.log(total), grad, best_score, emitted, taken, heard, counts[..., :tokens].sum(-1))


def _row_numbers(shape, logit_lengths, target_lengths, band_starts):
    """Yield, for each utterance, which row of the logits each live cell is; -1 outside a band."""
    first = 0
    for b, (frames, count) in enumerate(zip(map(int, logit_lengths), map(int, target_lengths), strict=True)):
        t, u = np.indices((frames, count + 1))
        if len(shape) == 2:
            yield first + t * (count + 1) + u
            first += t.size
        else:
            s = u if band_starts is None else u - np.asarray(band_starts, np.int64)[b, :frames, None]
            yield np.where((s >= 0) & (s < shape[2]), (b * shape[1] + t) * shape[2] + s, -1)


def by_enumeration(
    logits,
    targets,
    logit_lengths,
    target_lengths,
    *,
    blank,
    topology="regular",
    from_log_probs=False,
    fastemit_lambda=0.0,
    delay_penalty=0.0,
    clamp=None,
    band_starts=None,
    gaps=None,
    gap_penalty=0.0,
):
    """List every path of tiny padded, packed or banded logits, and return an ``Expected``."""
    logits, targets = np.asarray(logits).astype(np.float64), np.asarray(targets)
    batch, columns = targets.shape
    most_frames = max(logit_lengths, default=0) if logits.ndim == 2 else logits.shape[1]
    width = logits.shape[2] if logits.ndim == 4 and band_starts is None else columns + 1
    result = Expected(
        np.zeros(batch),
        np.zeros(logits.shape),
        np.zeros(batch),
        np.full((batch, columns), -1),
        np.full((batch, columns), -1),
        np.zeros((batch, columns)),
        np.zeros((batch, most_frames, width)),
    )
    rows = np.concatenate([logits.reshape(-1, logits.shape[-1]), np.full((1, logits.shape[-1]), -np.inf)])
    for b, numbers in enumerate(_row_numbers(logits.shape, logit_lengths, target_lengths, band_starts)):
        labels = targets[b, : target_lengths[b]].tolist()
        is_gap = (numbers >= 0) & (gaps is not None and np.asarray(gaps)[b, : len(labels) + 1])
        options = from_log_probs, fastemit_lambda, delay_penalty, clamp, np.where(is_gap, -gap_penalty, -np.inf)
        one = _enumerate(rows[numbers], labels, blank, topology, *options)
        result.label_scores[b, : len(labels)] = one.label_scores
        result.losses[b], result.scores[b] = one.losses, one.scores
        result.grad.reshape(-1, logits.shape[-1])[numbers[numbers >= 0]] = one.grad[numbers >= 0]
        result.frames[b, : len(labels)], result.durations[b, : len(labels)] = one.frames, one.durations
        result.occupancy[b, : len(numbers), : len(labels) + 1] = one.occupancy
    return result


def best_score(cells, labels, *, blank, topology="regular", delay_penalty=0.0, gaps=(), gap_penalty=0.0, spans=None):
    """The best path's score through one utterance's logits [T, U + 1, V], one arc at a time.

    With ``spans``, each label's frame and duration, only the paths that emit the labels there count.
    """
    frames, tokens = len(cells), _token_count(cells.shape[-1], topology)
    heads = [cells[..., :tokens], cells[..., tokens:]]
    log_probs = np.concatenate([_log_softmax(head.astype(np.float64)) for head in heads if head.shape[-1]], -1)
    best = {(0, 0): 0.0}
    for t, u in itertools.product(range(frames), range(len(labels) + 1)):
        if (t, u) not in best:
            continue
        gap = [_Arc((t + 1, u), [], -gap_penalty)] * bool(len(gaps) and gaps[u])
        for arc in gap + _arcs(t, u, frames, labels, blank % tokens, tokens, topology, delay_penalty):
            if spans is None or arc.end[1] == u or spans[u] == (t, arc.end[0] - t):
                score = best[t, u] + arc.bonus + sum(log_probs[t][use] for use in arc.uses)
                best[arc.end] = max(best.get(arc.end, -np.inf), score)
    return best.get((frames, len(labels)), -np.inf)


def by_recursion(
    logits,
    targets,
    logit_lengths,
    target_lengths,
    *,
    blank,
    topology="regular",
    from_log_probs=False,
    delay_penalty=0.0,
    band_starts=None,
):
    """Return the [B] losses of a tensor in any layout, differentiably, one arc at a time.

    An utterance with no path has the loss +inf and adds nothing to the gradient.
    """
    rows = logits.double().flatten(end_dim=-2)
    tokens = _token_count(logits.shape[-1], topology)
    losses = []
    for b, numbers in enumerate(_row_numbers(logits.shape, logit_lengths, target_lengths, band_starts)):
        labels = [int(label) for label in targets[b][: int(target_lengths[b])]]
        cells = rows[torch.from_numpy(numbers.clip(0))]
        allowed = torch.from_numpy(numbers >= 0)[..., None] & (cells != -torch.inf)
        cells = cells.masked_fill(~allowed, -1e300)  # Finite, so that autograd makes no NaN of a dead cell.
        if not from_log_probs:
            cells = torch.cat([cells[..., :tokens].log_softmax(-1), cells[..., tokens:].log_softmax(-1)], -1)
        frames, allowed = len(numbers), allowed.numpy()
        arriving = {(0, 0): [cells[:0].sum()]}
        for t, frame in enumerate(cells):
            for u in range(len(labels) + 1):
                if (t, u) not in arriving:
                    continue
                alpha = torch.stack(arriving.pop((t, u))).logsumexp(0)
                for arc in _arcs(t, u, frames, labels, blank % tokens, tokens, topology, delay_penalty):
                    if all(allowed[t][use] for use in arc.uses):
                        score = sum((frame[use] for use in arc.uses), alpha + arc.bonus)
                        arriving.setdefault(arc.end, []).append(score)
        last = arriving.get((frames, len(labels)))
        losses.append(-torch.stack(last).logsumexp(0) if last else cells[:0].sum() + torch.inf)
    return torch.stack(losses)


def by_scan(logits, targets, logit_lengths, target_lengths, *, blank):
    """Return the regular losses and gradient of finite padded logits, a frame at a time, for long utterances."""
    leaf = torch.tensor(np.asarray(logits).astype(np.float64), requires_grad=True)
    losses = []
    for cells, labels, frames, count in zip(leaf, targets, logit_lengths, target_lengths, strict=True):
        log_probs = cells[:frames, : count + 1].log_softmax(-1)
        emitted = log_probs[:, torch.arange(int(count)), torch.tensor(labels[:count].tolist(), dtype=torch.int64)]
        climbs = torch.nn.functional.pad(emitted.cumsum(1), (1, 0))  # From label position 0 to u, within a frame.
        leaving = climbs[0] + log_probs[0, :, blank]
        for climb, blanks in zip(climbs[1:], log_probs[1:, :, blank], strict=True):
            leaving = (leaving - climb).logcumsumexp(0) + climb + blanks
        losses.append(-leaving[-1])
    losses = torch.stack(losses)
    return losses.detach().numpy(), torch.autograd.grad(losses.sum(), leaf)[0].numpy()


def relative_error(actual, expected):
    """The L2 norm of the error over that of ``expected``; the error's own norm where that is 0."""
    actual, expected = (
        x.detach().cpu().double().numpy() if torch.is_tensor(x) else np.asarray(x).astype(np.float64)
        for x in (actual, expected)
    )
    assert actual.shape == expected.shape, f"shapes {actual.shape} and {expected.shape} differ"
    return float(np.linalg.norm(actual - expected) / (np.linalg.norm(expected) or 1))


def random_batch(logit_lengths, target_lengths, classes, *, blank=0, topology="regular", dtype=np.float32, seed=0):
    """Padded normal logits with ``classes`` in all, durations included, and labels that are no kind of blank."""
    rng = np.random.default_rng(seed)
    batch, frames, labels = len(logit_lengths), max(logit_lengths, default=0), max(target_lengths, default=0)
    tokens = _token_count(classes, topology)
    blanks = 1 + len(topology.durations) if isinstance(topology, MultiBlank) else 1
    choices = np.setdiff1d(np.arange(tokens), blank % tokens - np.arange(blanks))
    return Batch(
        rng.standard_normal((batch, frames, labels + 1, classes)).astype(dtype),
        rng.choice(choices, (batch, labels)).astype(np.int32),
        np.array(logit_lengths, np.int32),
        np.array(target_lengths, np.int32),
    )


def live_cells(logits, logit_lengths, target_lengths):
    """The [B, T, U + 1] mask of cells that are not padding. ``logits[mask]`` is the packed layout."""
    t, u = np.indices(logits.shape[1:3])
    return (t < np.asarray(logit_lengths)[:, None, None]) & (u <= np.asarray(target_lengths)[:, None, None])


def load_vector(name):
    """The arrays of ``vectors/<name>.npz`` as a dict, with ``options`` and ``meta`` parsed."""
    with np.load(Path(__file__).parents[1] / "vectors" / f"{name}.npz") as arrays:
        return {key: json.loads(str(value)) if key in ("options", "meta") else value for key, value in arrays.items()}
