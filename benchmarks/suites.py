"""The rows of each suite."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from benchmarks import long_speech
from benchmarks.cases import OURS, Case, Entry, Lengths, Peer, Row
from cupy_rnnt import TDT, MultiBlank
from cupy_rnnt._cuda import tuning

PEERS = (
    Peer("torchaudio", "benchmarks.steps:torchaudio_loss", halves=True),
    Peer("warprnnt_numba", "benchmarks.steps:warprnnt_numba_loss", most_cpu_cells=20_000),  # Python loops, on a CPU.
    Peer("warp_rnnt", "benchmarks.steps:warp_rnnt_loss", most_cpu_cells=0),
    Peer("fast_rnnt", "benchmarks.steps:fast_rnnt_loss"),
)
TRANSFORMERS = Peer("transformers", "benchmarks.whole_model:transducer")  # For the suite model alone.

_LOSS = Entry(OURS, "benchmarks.steps:loss")
_UNCHECKED = Entry("check=False", _LOSS.step, (("check", False),))
_REPLAYED = Entry("CUDA graph", "benchmarks.steps:replayed")
_FUSED = Entry("fused", "benchmarks.steps:fused")
_PRUNED = Entry("pruned", "benchmarks.steps:pruned", exact=False)
_TDT = TDT((0, 1, 2, 3, 4))
# H, V, the topology and the dropout.
_JOINERS = {
    "V=500": (512, 500, "regular", 0.0),
    "V=1025": (640, 1025, "regular", 0.0),
    "V=1025, dropout": (640, 1025, "regular", 0.2),
    "V=8193 TDT": (640, 8193, _TDT, 0.0),
    "V=8193 TDT, dropout": (640, 8193, _TDT, 0.2),
    "V=13088": (640, 13088, "regular", 0.0),
}


def _spread(frames: tuple[int, int], labels: tuple[int, int], cells: int, batch: int = 128) -> Lengths:
    """Lengths from the least to the most of each, skewed so that they have about this many live cells."""
    ranks = np.linspace(0, 1, batch)
    mean_labels = cells / batch / np.mean(frames) - 1
    skew = (labels[1] - mean_labels) / (mean_labels - labels[0])
    frame_counts = np.interp(np.random.default_rng(0).permutation(ranks), (0, 1), frames)
    return tuple(
        (round(t), round(u)) for t, u in zip(frame_counts, np.interp(ranks**skew, (0, 1), labels), strict=True)
    )


# The three batches that NeMo's Flash RNN-T was measured on (github.com/MahmoudAshraf97/flash-rnnt-paper).
FLASH_BATCHES = {
    "short": _spread((47, 69), (29, 50), 282_687),
    "medium": _spread((227, 244), (40, 96), 2_300_131),
    "long": _spread((851, 885), (325, 458), 41_122_726),
}


@dataclass(frozen=True)
class Plan:
    """What decides the rows."""

    gpu: bool
    lengths: Lengths
    peers: Sequence[Peer] = ()
    with_built_in: bool = False  # Whether PyTorch's own CTC and transformers' own loss take part.
    recorded: Case | None = None  # A real model's joiner.
    long_speech: Path | None = None  # A real recording, through that model and a CTC one.
    outside_peers: Sequence[str] = ()  # Each --peer, as module:function.

    @property
    def batch(self) -> int:
        return 30 if self.gpu else 4

    @property
    def dtypes(self) -> tuple[str, ...]:
        """The types in which peers are met."""
        return ("float32", "bfloat16") if self.gpu else ("float32",)

    def speech(self, tokens: int = 500, batch: int | None = None) -> Case:
        return Case(self.lengths[: batch or self.batch], tokens)

    @property
    def outside(self) -> list[Entry]:
        """The entries of the outside peers, for any row with a joiner."""
        step = "benchmarks.outside_peer:step"
        return [Entry(name, step, (("name", name),), library=name, patient=True) for name in self.outside_peers]

    def rivals(self, case: Case) -> list[Entry]:
        return [
            Entry(peer.name, peer.step, library=peer.name)
            for peer in self.peers
            if case.dtype in self.dtypes
            and (case.dtype == "float32" or peer.halves)
            and (self.gpu or case.live_cells <= peer.most_cpu_cells)
        ]


def _even(batch: int, frames: int, labels: int, tokens: int) -> Case:
    return Case(((frames, labels),) * batch, tokens)


def _shapes(plan: Plan) -> Iterator[tuple[str, Case]]:
    yield "one utterance", _even(1, 150, 40, 28)
    for name, cpu_batch, *sizes in (
        ("characters", 16, 150, 40, 28),
        ("large vocabulary", 4, 150, 20, 5000),
        ("long", 2, 1500, 300, 50),
    ):
        for batch in (16, 64) if plan.gpu else (cpu_batch,):
            yield f"{name} B={batch}", _even(batch, *sizes)
    for batch, tokens in ((16, 500), (64, 500), (30, 500), (30, 1025), (30, 4096)) if plan.gpu else ((4, 500),):
        yield f"speech B={batch} V={tokens}", plan.speech(tokens, batch)
    yield f"peaked speech B={plan.batch} V=500", replace(plan.speech(), peaked=True)


def loss(plan: Plan) -> Iterator[Row]:
    """Forward and backward on stored logits. On a GPU, the peers' float16 stands in for bfloat16."""
    for dtype in plan.dtypes if plan.gpu else ("float32", "float16", "bfloat16"):
        for name, shape in _shapes(plan):
            case = replace(shape, dtype=dtype)
            entries = [_LOSS, *[_UNCHECKED, _REPLAYED] * plan.gpu, *plan.rivals(case)]
            yield Row(name, case, entries, None if dtype in plan.dtypes else f"{name}, float32")


def variants(plan: Plan) -> Iterator[Row]:
    """The other topologies and packed logits, against the regular loss."""
    case = plan.speech(1025)
    yield Row("regular", case, [_LOSS])
    for name, variant in {
        "TDT, 5 durations": replace(case, topology=_TDT),
        "multi-blank, 3 big blanks": replace(case, topology=MultiBlank((2, 4, 8))),
        "modified": replace(case, topology="modified"),
        "constrained": replace(case, topology="constrained"),
        "packed": replace(case, kind="packed"),
    }.items():
        yield Row(name, variant, [_LOSS], "regular, float32")


def joint(plan: Plan) -> Iterator[Row]:
    """A tanh joiner and the loss, forward and backward. The peer follows PyTorch's own joiner."""
    peer = Entry("torchaudio", "benchmarks.steps:torchaudio_joint", library="torchaudio")
    rivals = [peer] * any(peer.name == "torchaudio" for peer in plan.peers)
    for dtype in plan.dtypes:
        for name, (hidden, tokens, topology, dropout) in _JOINERS.items():
            case = replace(plan.speech(tokens), kind="joint", dtype=dtype, hidden=hidden)
            case, entries = (
                replace(case, topology=topology, dropout=dropout),
                [_FUSED, _PRUNED, *rivals * (tokens == 500), *plan.outside],
            )
            if tokens == 500 or (dtype == "bfloat16" and not dropout):
                yield Row(f"untrained {name}", case, entries)
            yield Row(f"trained-like {name}", replace(case, peaked=True), entries)
    for name, lengths in FLASH_BATCHES.items() if plan.gpu else ():
        case = Case(lengths, 1024, "float16", "joint", hidden=640, dropout=0.1)
        yield Row(f"untrained Flash RNN-T {name}", case, [_FUSED, *plan.outside])
        yield Row(f"trained-like Flash RNN-T {name}", replace(case, peaked=True), [_FUSED, *plan.outside])


def recorded(plan: Plan) -> Iterator[Row]:
    """A real model's joiner and the loss, forward and backward."""
    if plan.recorded and plan.recorded.recording:
        for dtype in plan.dtypes:
            case = replace(plan.recorded, dtype=dtype)
            yield Row(plan.recorded.recording.path.stem, case, [_FUSED, _PRUNED, *plan.outside])


def large_joint(plan: Plan) -> Iterator[Row]:
    """The fused joiner on a batch whose logits would take about 27 GB."""
    yield Row("untrained", replace(plan.speech(5000, 30), kind="joint"), [_FUSED, *plan.outside])


def model(plan: Plan) -> Iterator[Row]:
    """A whole step, AdamW included, of a model of Parakeet TDT 0.6B's size. It is untrained, so every cell is scored.

    Memory is the peak beyond the weights and AdamW's state. "Unfused" is transformers' own joiner and loss.
    """
    fused = Entry("fused", TRANSFORMERS.step, (("fused", True),))
    unfused = Entry("unfused", TRANSFORMERS.step, (("fused", False),), library=TRANSFORMERS.name, patient=True)
    encoder = Entry("encoder alone", "benchmarks.whole_model:encoder_alone", exact=False)
    parakeet = {"topology": _TDT, "hidden": 640, "encoder_layers": 24, "encoder_width": 1024}
    for batch in (8, 16) if plan.gpu else (1,):
        case = replace(_even(batch, 188, 60, 8193), kind="model", dtype=plan.dtypes[-1], **parakeet)
        yield Row(f"15 seconds, B={batch}", case, [fused, encoder, *[unfused] * plan.with_built_in])


def ctc(plan: Plan) -> Iterator[Row]:
    """CTC from logits, forward and backward. The peer is PyTorch's log_softmax and ctc_loss."""
    peer = Entry("torch", "benchmarks.steps:torch_ctc", library="torch")
    entries = [Entry(OURS, "benchmarks.steps:ctc"), *[peer] * plan.with_built_in]
    yield Row("CTC", replace(_even(16, 400, 80, 500), kind="ctc"), entries)


def memory(plan: Plan) -> Iterator[Row]:
    """Peak memory beyond the inputs, as a multiple of the logits' size. Peers compute the gradient."""
    entries = [
        _LOSS._replace(label="with gradient"),
        Entry("loss alone", "benchmarks.steps:forward_only", (("record", True),)),
        Entry("no_grad", "benchmarks.steps:forward_only", (("record", False),)),
        Entry("out=logits", "benchmarks.steps:in_place"),
        *plan.rivals(plan.speech()),
    ]
    yield Row("speech", plan.speech(), [entry._replace(job="weigh") for entry in entries])


def growth(plan: Plan) -> Iterator[Row]:
    """Ten times each size."""
    sizes = (8, 200, 40, 500) if plan.gpu else (2, 100, 20, 500)
    yield Row("base", _even(*sizes), [_LOSS])
    for axis, letter in enumerate("BTUV"):
        grown = [10 * size if index == axis else size for index, size in enumerate(sizes)]
        yield Row(f"10 x {letter}", _even(*grown), [_LOSS], "base, float32")
    yield Row("U >> T", _even(sizes[0], 10, 500, 500), [_LOSS])
    yield Row("U >> T, 10 x U", _even(sizes[0], 10, 5000, 500), [_LOSS], "U >> T, float32")


def align(plan: Plan) -> Iterator[Row]:
    """The best path through one long recording: CTC's, and a transducer's in pieces of 256 frames."""
    ours, peer = Entry(OURS, "benchmarks.aligners:ctc", job="align"), "torchaudio"
    rivals = [Entry(peer, "benchmarks.aligners:torchaudio_ctc", library=peer, job="align")]
    rivals *= any(found.name == peer for found in plan.peers)
    certified = Entry("certified", "benchmarks.aligners:joint", job="align")
    in_pieces = certified._replace(label=OURS, options=(("piece_frames", 256),))
    for name, kind, entry, compared, others in (
        ("CTC", "long-ctc", ours, 10, rivals),
        ("in pieces", "long-joint", in_pieces, 5, [certified]),
    ):
        for minutes in (compared, 6, 60):
            case = long_speech.case_of(kind, minutes, plan.long_speech, plan.recorded)
            baseline = f"{name}, 6 minutes, float32" if minutes == 60 else None
            yield Row(f"{name}, {minutes} minutes", case, [entry, *others * (minutes == compared)], baseline)


def _probes(plan: Plan) -> Iterator[Row]:
    """Shapes that between them stress every kernel."""
    yield Row("characters", _even(64, 150, 40, 28))
    yield Row("long", _even(64, 1500, 300, 50))
    yield Row("large vocabulary", _even(16, 150, 20, 5000))
    yield Row("speech V=500", plan.speech())
    yield Row("speech V=500", replace(plan.speech(), dtype="bfloat16"))
    yield Row("speech V=1025", replace(plan.speech(1025), dtype="bfloat16"))


def host(plan: Plan) -> Iterator[Row]:
    """Time on the host, and on a GPU the device's time per kernel and step, with check=False."""
    small = _even(4, 20, 5, 28)
    yield Row("new shapes, launches stubbed", small, [_LOSS._replace(job="stubbed_host_ratios")])
    if not plan.gpu:
        return
    yield Row("first call", small, [_UNCHECKED._replace(job="first_call")])
    yield Row("new shapes", small, [_LOSS._replace(job="host_ratios")])
    entries = [Entry("empty", "benchmarks.steps:nothing"), _UNCHECKED, _LOSS._replace(label="check=True")]
    jobs = {"host time": "host_times", "host time, no second thread": "host_times_on_one_thread"}
    if sys.platform == "linux":
        jobs["host time, one core"] = "host_times_on_one_core"
    for name, job in jobs.items():
        yield Row(name, small, [entry._replace(job=job) for entry in entries + plan.rivals(small)])
    # The profiler comes last, because a process stays slower once it has run.
    for row in _probes(plan):
        yield replace(row, entries=[_UNCHECKED._replace(job="kernel_times")])
    for row in joint(plan):
        if row.case.dtype != "float32" or row.case.tokens == 500:
            yield replace(row, entries=[_FUSED._replace(job="kernel_times", options=_UNCHECKED.options)])


def tune(plan: Plan) -> Iterator[Row]:
    """One launch parameter at a time, as a multiple of the default's time. A star marks the default."""
    entries = [_UNCHECKED._replace(label="default")]
    for name, values in tuning.CANDIDATES.items():
        for value in values:
            label = f"{name} = {value}" + " *" * (value == getattr(tuning.CURRENT, name))
            entries.append(Entry(label, "benchmarks.steps:tuned", ((name, value),)))
    for row in _probes(plan):
        yield replace(row, entries=entries)


SUITES: dict[str, Callable[[Plan], Iterator[Row]]] = {
    suite.__name__.replace("_", "-"): suite
    for suite in (loss, variants, joint, recorded, ctc, memory, growth, align, large_joint, model, tune, host)
}
OPT_IN = ("align", "large-joint", "model", "tune")
WITH_A_JOINER = ("joint", "recorded", "large-joint")  # Where a --peer takes part.
GPU_ONLY = ("tune",)


def rows_of(suite: str, plan: Plan, only: str = "", quick: bool = False) -> list[Row]:
    """The rows whose title holds ``only``, and their baselines."""
    rows = list(SUITES[suite](plan))
    titles = {title for row in rows if only.lower() in row.title.lower() for title in (row.title, row.baseline)}
    return [replace(row, case=row.case.shrunk()) if quick else row for row in rows if row.title in titles]
