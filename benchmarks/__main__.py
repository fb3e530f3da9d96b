"""Measure cupy_rnnt's speed and memory beside those of every peer that imports."""

from __future__ import annotations

import argparse
import contextlib
import csv
import dataclasses
import json
import re
from collections.abc import Sequence
from pathlib import Path

from tqdm import tqdm

from benchmarks import chart, long_speech, machine_code, suites, tables
from benchmarks.cases import PEER_CALL, Case, Result
from benchmarks.lengths import speech_lengths
from benchmarks.recorded import ARRAYS, UNREADABLE, recorded_case
from benchmarks.runner import Runner
from cupy_rnnt._core.options import ACTIVATIONS

_PEER_CONTRACT = f"""A peer is called as {PEER_CALL}.
It returns each utterance's loss, [B], with a gradient for the four floats. The arguments are those of joint_rnnt_loss,
with int32 targets and lengths, all on the device. `blank` is the last token class. `durations` is TDT's tuple, whose
outputs come last, or () for the regular loss. In a half type the call runs under autocast, with a float32 weight and
bias. A peer may raise NotImplementedError to decline a row. Its loss and gradients must agree with cupy_rnnt's, which
is checked without dropout."""


def _peer_name(text: str) -> str:
    if not re.fullmatch(r"[\w.]+:[\w.]+", text) or text.partition(":")[0].endswith(".py"):
        raise argparse.ArgumentTypeError(f"got {text!r}. For the function loss in my_peer.py, write my_peer:loss")
    return text


def _recorded(parser: argparse.ArgumentParser, options: argparse.Namespace) -> Case | None:
    if options.joiner is None:
        if "recorded" in options.suite or options.durations or options.without or options.classes or options.dropout:
            parser.error("the suite recorded, --durations, --without, --classes and --dropout need --joiner")
        return None
    if options.durations is None:
        parser.error("--joiner needs --durations: 0 1 2 3 4 for Parakeet TDT, or no numbers for a regular model")
    if not 0 <= options.dropout < 1:
        parser.error(f"--dropout must lie in [0, 1); got {options.dropout}")
    try:
        case = recorded_case(
            options.joiner, options.activation, options.durations, options.blank, options.without, options.classes
        )
    except UNREADABLE as error:
        parser.error(f"cannot use the .npz {options.joiner}: {error}")
    return dataclasses.replace(case, dropout=options.dropout)


def _check_long_speech(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    if options.joiner is None or options.classes:
        parser.error("--long-speech needs the whole output layer of its model: give --joiner, without --classes")
    try:
        long_speech.check_file(options.long_speech)
    except UNREADABLE as error:
        parser.error(f"cannot use the .npz {options.long_speech}: {error}")


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add(
        "--suite",
        nargs="+",
        choices=["all", *suites.SUITES, "kernels"],
        help="all omits align, kernels, large-joint, model and tune",
    )
    add("--tune", action="store_const", dest="suite", const=["tune"], help="sweep the kernels' launch parameters")
    add("--only", default="", metavar="SUBSTRING", help="keep the rows whose name and type hold this")
    add("--no-peers", action="store_true", help="measure cupy_rnnt alone, even if --peer is given")
    add("--device", choices=["cpu", "cuda"], help="default: cuda if there is a GPU")
    add("--lengths", type=Path, metavar="CSV", help="a frames,tokens table; default: drawn like LibriSpeech's")
    add("--budget", type=float, metavar="SECONDS", help="of timed calls per entry; default: 2, or 0.25 on a GPU")
    add("--timeout", type=float, metavar="SECONDS", help="for a peer's entry; default: 240, or 30 on a GPU")
    add("--quick", action="store_true", help="tiny shapes, to try the benchmark itself")
    add("--output", type=Path, default=Path("runs/benchmark"), metavar="FOLDER", help="default: %(default)s")
    add("--chart-from", nargs="+", type=Path, metavar="JSON", help="only draw the chart, from earlier runs")
    add = parser.add_argument_group("a real model's joiner, for the suite recorded").add_argument
    add("--joiner", type=Path, metavar="NPZ", help=f"holds {', '.join(ARRAYS)}")
    add(
        "--durations", nargs="*", type=int, metavar="N", help="TDT's, whose outputs come last; none for a regular model"
    )
    add("--activation", choices=ACTIVATIONS, default="relu", help="default: %(default)s")
    add("--dropout", type=float, default=0.0, help="of its hidden layer; default: none")
    add("--blank", type=int, default=-1, help="default: the last class before any durations")
    add("--without", nargs="+", default=[], metavar="NAME", help="leave out the rows whose `condition` is this")
    add("--classes", type=int, metavar="V", help="cut the vocabulary to this size, and drop the durations")
    add = parser.add_argument_group("a real recording, for the suite align").add_argument
    add("--long-speech", type=Path, metavar="NPZ", help=f"holds {', '.join(long_speech.ARRAYS)}; needs --joiner")
    add = parser.add_argument_group("another joiner and loss, beside the fused one", _PEER_CONTRACT).add_argument
    add("--peer", nargs="+", action="extend", default=[], type=_peer_name, metavar="MODULE:FUNCTION")
    options = parser.parse_args(argv)
    options.suite = options.suite or ["align" if options.long_speech else "recorded" if options.joiner else "all"]
    if options.peer and not {"all", *suites.WITH_A_JOINER} & set(options.suite):
        parser.error(f"--peer needs a suite with a joiner: {', '.join(suites.WITH_A_JOINER)}")
    options.recorded = _recorded(parser, options)
    if options.long_speech:
        _check_long_speech(parser, options)
    try:
        options.speech = speech_lengths(options.lengths)
    except UnicodeError:
        parser.error(f"cannot use --lengths {options.lengths}: it is not UTF-8 text. Save it as CSV in UTF-8")
    except ImportError as error:
        parser.error(f"--lengths needs pandas, so pip install pandas: {error}")
    except (OSError, ValueError, csv.Error) as error:
        form = "The first row must be the header frames,tokens, and each other row must hold those two counts."
        parser.error(f"cannot use --lengths {options.lengths}: {error}. {form}")
    try:
        options.runs = [json.loads(path.read_text()) for path in options.chart_from or ()]
    except (OSError, ValueError) as error:
        parser.error(f"cannot read --chart-from: {error}")
    if not all(isinstance(run, dict) and {"machine", "quick", "rows"} <= run.keys() for run in options.runs):
        parser.error("--chart-from takes the results.json of earlier runs")
    try:
        options.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot make the folder {options.output}: {error.strerror}")
    return options


def _plan(runner: Runner, options: argparse.Namespace) -> suites.Plan:
    """Find the peers, and end the run if one that was asked for does not import."""
    if "model" in options.suite and not runner.importable([suites.TRANSFORMERS]):
        why = runner.machine["versions"].get("transformers", "(it is not installed)")
        raise SystemExit(f"The suite model needs transformers {why}.")
    plan = suites.Plan(runner.gpu, options.speech, recorded=options.recorded, long_speech=options.long_speech)
    if options.no_peers:
        return plan
    for name in options.peer:
        runner.load_peer(name)
    peers = runner.importable(suites.PEERS) if options.suite != ["model"] else []
    return dataclasses.replace(plan, peers=peers, with_built_in=True, outside_peers=options.peer)


def _run(runner: Runner, options: argparse.Namespace) -> Result:
    """The files are rewritten as rows finish, so that an interrupted run keeps what it has."""
    if not runner.gpu and set(options.suite) & set(suites.GPU_ONLY):
        raise SystemExit(f"The suite {' and '.join(suites.GPU_ONLY)} needs a GPU.")
    usual = [name for name in suites.SUITES if name not in suites.OPT_IN]
    names = [name for given in options.suite for name in (usual if given == "all" else [given])]
    runner.budget = options.budget or (0.01 if options.quick else 0.1 if names == ["tune"] else runner.budget)
    runner.timeout = options.timeout or runner.timeout
    plan = _plan(runner, options)
    chosen = {name: rows for name in names if (rows := suites.rows_of(name, plan, options.only, options.quick))}
    if not chosen:
        raise SystemExit(f"No row's name holds {options.only!r}.")
    source = options.lengths.name if options.lengths else "drawn"
    run: Result = {"machine": runner.machine, "lengths": source, "quick": options.quick, "rows": []}
    text = [tables.heading(run)]
    print(text[0], flush=True)
    with tqdm(total=sum(map(len, chosen.values())), unit="row", leave=False, disable=None) as progress:
        for name, rows in chosen.items():
            for row in rows:
                progress.set_description(f"{name}: {row.title}")
                run["rows"].append(runner.run(name, row))
                (options.output / "results.json").write_text(json.dumps(run, indent=1))
                progress.update()
            if name == "host":
                runner.close()  # The profiler has slowed these workers. The next suite starts its own.
            text.append(tables.section(name, run["rows"][-len(rows) :]))
            (options.output / "results.md").write_text("\n".join(text))
            with progress.external_write_mode():
                print(text[-1], flush=True)
    return run


def main(argv: Sequence[str] | None = None) -> int:
    """Return 1 if an entry of ours failed. A peer's failure is a result."""
    options = _parse(argv)
    if options.runs:
        if not chart.draw(options.runs, options.output / "chart.png"):
            raise SystemExit("These runs hold no float32 row of the loss or joint suite with torchaudio in it.")
        return 0
    if "kernels" in options.suite:
        try:
            text = machine_code.table(options.only)
        except ImportError as error:
            raise SystemExit(f'The suite kernels needs pip install ".[cuda13]" nvidia-cuda-nvdisasm: {error}') from None
        (options.output / "kernels.md").write_text(text)
        print(text)
        options.suite = [name for name in options.suite if name != "kernels"]
        if not options.suite:
            return 0
    with contextlib.closing(Runner(options.device)) as runner:
        run = _run(runner, options)
    chart.draw([run], options.output / "chart.png")
    results = [result for row in run["rows"] for result in (row, *row["results"].values())]
    return int(any("failure" in result and not result.get("peer") for result in results))


if __name__ == "__main__":
    raise SystemExit(main())
