"""Runs rows on the workers, and gathers what they find."""

from __future__ import annotations

import collections
import importlib.util
import math
from collections.abc import Iterable
from dataclasses import replace

from benchmarks.cases import OURS, Case, Entry, Peer, Result, Row, Sample, Task
from benchmarks.worker import Worker

_START_SECONDS = 180  # For imports from a cold disk.
_OUR_PATIENCE = 4  # Times the peers' timeout: our entries compile, and some rows are ours alone for their size.


class Runner:
    def __init__(self, device: str | None) -> None:
        self._workers: dict[str, Worker] = collections.defaultdict(Worker)
        self.machine = self._workers[OURS].call("machine", device, timeout=_START_SECONDS)
        if "failure" in self.machine:
            raise SystemExit(
                f"The benchmark could not start on {device or 'this machine'}. It {self.machine['failure']}"
            )
        self.device: str = self.machine["device"]
        self.gpu = self.device == "cuda"
        self.budget, self.timeout = (0.25, 30.0) if self.gpu else (2.0, 240.0)

    def close(self) -> None:
        for worker in self._workers.values():
            worker.close()

    def importable(self, peers: Iterable[Peer]) -> list[Peer]:
        """The peers that import. The versions record why any other that is installed does not."""
        found = []
        for peer in peers:
            if importlib.util.find_spec(peer.name):
                result = self._workers[peer.name].call("version", peer.name, timeout=_START_SECONDS)
                self.machine["versions"][peer.name] = result.get("version") or f"({result['failure']})"
                found += [peer] * ("version" in result)
        return found

    def load_peer(self, name: str) -> None:
        """Import a --peer in its own worker, or end the run with the reason."""
        result = self._workers[name].call("load_peer", name, timeout=_START_SECONDS)
        if "failure" in result:
            raise SystemExit(
                f"Cannot use --peer {name}: {result['failure'].removeprefix('failed: ')}\n"
                "Its module must be in the current folder or on PYTHONPATH. See --help for what it is given."
            )

    def _floor_ms(self, case: Case) -> float:
        live, total = case.live_cells * case.shape[-1], math.prod(case.shape)
        if self.gpu:
            return 1e3 * (2 * live + total) * case.itemsize / self.machine["bytes_per_second"]
        return 1e3 * 2 * live / self.machine["exp_per_second"]

    def run(self, suite: str, row: Row) -> Result:
        case, results, reference = row.case, {}, None
        for entry in row.entries:
            peer = entry.library != OURS
            worker = self._workers[entry.library]
            if entry.job == "first_call":
                worker.close()  # It needs a fresh process.
            if peer and case.dropout:
                result = self._with_its_own_mask(entry, row)
            else:
                result = self._call(entry, case, reference if entry.exact else None)
            sample = result.pop("sample", None)
            if entry is row.entries[0]:
                reference = sample
            if entry.job == "first_call":
                worker.close()  # And it leaves one that has no cache.
            results[entry.label] = result | {"peer": peer}
        record = {"suite": suite, "name": row.name, "dtype": case.dtype, "title": row.title, "baseline": row.baseline}
        record |= {"sizes": case.sizes, "logits_bytes": math.prod(case.shape) * case.itemsize, "results": results}
        if suite in ("loss", "variants"):
            record["floor_ms"] = self._floor_ms(case)
        if case.kind == "joint" and suite != "host":
            record |= {"hidden": case.hidden} | self._ask("visited", case, self.device)
            record |= {} if self.gpu else self._ask("matmul", case, self.budget)
        elif suite == "loss":
            record |= self._ask("occupied", case, self.device)
        return record

    def _call(self, entry: Entry, case: Case, reference: Sample | None = None) -> Result:
        patience = _OUR_PATIENCE if entry.patient or entry.library == OURS else 1
        task = Task(entry, case, self.device, self.budget, reference)
        return self._workers[entry.library].call(entry.job, task, timeout=self.timeout * patience)

    def _with_its_own_mask(self, peer: Entry, row: Row) -> Result:
        """Compare a peer with the row's first entry without dropout, since their masks differ. Then time it with."""
        undropped = replace(row.case, dropout=0.0)
        ours = self._call(row.entries[0]._replace(job="verify"), undropped)
        if "failure" in ours:
            return {"failure": f"not compared: {row.entries[0].label} {ours['failure']}"}
        verdict = self._call(peer._replace(job="verify"), undropped, ours["sample"])
        if "failure" in verdict:
            return verdict
        return self._call(peer, row.case) | {name: verdict[name] for name in ("loss_error", "gradient_error")}

    def _ask(self, job: str, *arguments: object) -> Result:
        return self._workers[OURS].call(job, *arguments, timeout=self.timeout * _OUR_PATIENCE)
