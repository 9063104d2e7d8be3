"""Run Headway and then TRL on the same work. Print the ratio, the share of the limit, and where the time went."""

import argparse
import math
import multiprocessing
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any, TypeVar

from benchmarks import limit
from benchmarks.contestants import Timing, install_peer, time_headway, time_peer
from benchmarks.standin_model import write_standin
from benchmarks.trial import Trial
from benchmarks.workloads import WORKLOADS, Workload

Result = TypeVar("Result")
_SYNCHRONOUS = ("adaptiveAsync.minAsyncRatio=0", "adaptiveAsync.maxAsyncRatio=0")


def apart(function: Callable[..., Result], *arguments: Any) -> Result:
    """In a process of its own, so that this one holds nothing of a GPU while a run is timed."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def prepare(workload: Workload, options: argparse.Namespace, folder: Path) -> Trial:
    trial = replace(workload.trial, steps=options.steps or workload.trial.steps)
    if not trial.data:
        workload.write_prompts(options.gsm8k, folder / "prompts.jsonl")
        trial = replace(trial, data=str(folder / "prompts.jsonl"))
    if workload.standin:
        apart(write_standin, *workload.standin, options.tokenizer or trial.model, folder / "model")
        trial = replace(trial, model=str(folder / "model"))
    return trial


def outcome(timing: Timing, goal: float | None) -> str:
    if goal is None:
        return f"{timing.tokens / timing.seconds:,.1f} tokens/s ({timing.tokens:,} in {timing.seconds:.0f} s)"
    verb = "reached" if timing.seconds_to(goal) else "had not reached"
    return f"{verb} {goal} after {timing.seconds:.0f} s and {len(timing.steps)} steps"


def ratio(ours: Timing, peer: Timing, goal: float | None) -> str:
    if goal is None:
        return f"{ours.tokens / ours.seconds / (peer.tokens / peer.seconds):.2f}"
    if not (seconds := ours.seconds_to(goal)):
        return "none"
    return f"{theirs / seconds:.2f}" if (theirs := peer.seconds_to(goal)) else f"over {peer.seconds / seconds:.2f}"


def report_on_headway(label: str, trial: Trial, output: Path, settings: list[str]) -> Timing:
    ours = time_headway(trial, output, settings)
    speed = apart(limit.operations_per_second, trial.on_gpu)
    share = limit.operations(trial, output, ours) / speed / ours.seconds
    print(f"  {label:<12}{outcome(ours, trial.goal)}, after {ours.loading_seconds:.0f} s of loading")
    print(f"    {'limit':<12}{share:.0%} of it, at {speed / 1e9:,.0f} GFLOP/s")
    for service, spent in groupby(sorted(ours.activities.items()), lambda item: item[0][0]):
        shares = {activity: seconds / ours.seconds for (_, activity), seconds in spent}
        shares["wait"] = max(0, 1 - sum(shares.values()))
        print(f"    {service:<12}" + ", ".join(f"{name} {each:.1%}" for name, each in shares.items()), flush=True)
    return ours


def compare(trial: Trial, options: argparse.Namespace, peer_python: Path | None, folder: Path) -> None:
    ours = report_on_headway("Headway", trial, folder / "run", options.set)
    if options.synchronous:
        report_on_headway("synchronous", trial, folder / "synchronous", [*options.set, *_SYNCHRONOUS])
    if peer_python:
        steps = trial.steps if trial.goal else options.peer_steps
        peer = time_peer(peer_python, replace(trial, steps=steps), folder, options.patience * ours.seconds)
        print(f"  {'TRL':<12}{outcome(peer, trial.goal)}\n  {'ratio':<12}{ratio(ours, peer, trial.goal)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="+", choices=WORKLOADS)
    add("--gsm8k", type=Path, help="GSM8K's train.jsonl, for every workload but sums")
    add("--steps", type=int, help="by default, the workload's own number")
    add("--seeds", type=int, nargs="+", default=[0])
    add("--set", action="append", default=[], metavar="PATH=VALUE", help="as for headway run")
    add("--synchronous", action="store_true", help="also time Headway at async ratio 0")
    add("--tokenizer", help="a folder with SmolLM2's tokenizer, for stand-in models on a machine with no network")
    add("--no-peer", action="store_true")
    add("--peer-steps", type=int, default=1, help="the peer is synchronous, so its steps are alike")
    add("--peer-python", type=Path, help="a Python that has TRL; by default one is installed")
    add("--patience", type=float, default=math.inf, help="stop the peer after this many times Headway's time")
    options = parser.parse_args()
    if not (options.gsm8k and options.gsm8k.is_file()) and not all(
        WORKLOADS[each].trial.data for each in options.workloads
    ):
        parser.error("these workloads need --gsm8k, with the path of GSM8K's train.jsonl")

    peer_python = None if options.no_peer else (options.peer_python or install_peer()).absolute()
    for name in options.workloads:
        for seed in options.seeds:
            print(f"{name}, seed {seed}", flush=True)
            with tempfile.TemporaryDirectory() as folder:
                trial = replace(prepare(WORKLOADS[name], options, Path(folder)), seed=seed)
                compare(trial, options, peer_python, Path(folder))


if __name__ == "__main__":
    main()
