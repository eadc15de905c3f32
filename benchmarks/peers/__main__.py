"""Run one peer, on the CPU, on the work in a folder, and write NAME.json there."""

import argparse
import os
import sys
from pathlib import Path

import psutil

from benchmarks.peers.work import load_work

ENVIRONMENT = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "CUDA_VISIBLE_DEVICES": "",
    "PFL_PYTORCH_DEVICE": "cpu",
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
}


def restart_under_torchrun(workers: int) -> None:
    """pfl trains clients side by side only as a distributed job."""
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    job = [f"--nproc-per-node={workers}", "-m", "benchmarks.peers", *sys.argv[1:]]
    os.execv(sys.executable, [sys.executable, *torchrun, *job])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    parser.add_argument("name", choices=["textbook", "flower", "pfl", "pfl-tuned"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--precision", choices=["auto", "fp32"], default="auto")
    parser.add_argument("--cpus-per-client", type=int, default=1, help="more if cores would idle")
    args = parser.parse_args()
    if args.cpus_per_client < 1:
        parser.error("--cpus-per-client must be at least 1")
    os.environ.update(ENVIRONMENT)  # the libraries read these on import

    work = load_work(args.folder.resolve())
    smallest_cohort = min(map(len, work.rounds), default=0)
    if not smallest_cohort:
        parser.error("every round needs a client with images")
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else psutil.cpu_count() or 1
    workers = max(1, min(cores // args.cpus_per_client, smallest_cohort))
    threads = cores // workers

    if args.name in ("textbook", "flower"):
        from benchmarks.peers import on_flower

        record = on_flower.run(args.name, work, workers, threads)
    else:
        if workers > 1 and "TORCHELASTIC_RUN_ID" not in os.environ:
            restart_under_torchrun(workers)
        from benchmarks.peers import on_pfl

        record = on_pfl.run(work, threads, args.name == "pfl-tuned", args.precision)
    if os.environ.get("RANK", "0") == "0":
        record.write(work.folder / f"{args.name}.json")
    if "RANK" in os.environ:
        import torch.distributed

        torch.distributed.barrier()
        os._exit(0)  # gloo's threads now and then abort an orderly exit


if __name__ == "__main__":
    main()
