"""Times the benchmark models in PyTorch on one GPU, as `ddptrain bench step --device cuda` does.

A step copies a batch from pinned memory, runs forward, backward and fused Adam,
and reads the loss. It prints one JSON line for each workload.
"""

import argparse
import fcntl
import json
import signal
import statistics
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress

import torch
from torch_models import SIZES, Loss, build_batch, build_network


class Workload:
    """A model with its sizes, such as "gpt --width 768"."""

    def __init__(self, text: str, args: argparse.Namespace) -> None:
        name, *flags = text.split()
        size = SIZES[name]._replace(**{flag.removeprefix("--"): int(value) for flag, value in zip(flags[::2], flags[1::2])})
        self.text, self.args = text, args
        self.model = Loss(build_network(name, size)).to(args.device)
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=1e-3, fused=True)
        self.forward: Callable[..., torch.Tensor] = torch.compile(self.model, dynamic=False) if args.mode == "compiled" else self.model
        self.batch = [part.pin_memory() if args.device == "cuda" else part for part in build_batch(name, size)]

    def step(self) -> float:
        """Take a step, and return its seconds."""
        start = time.perf_counter()
        self.optimizer.zero_grad()
        with torch.autocast(self.args.device, torch.bfloat16, enabled=self.args.precision == "bfloat16"):
            loss = self.forward(*(part.to(self.args.device, non_blocking=True) for part in self.batch))
        loss.backward()
        self.optimizer.step()
        loss.item()  # waits for the whole step
        return time.perf_counter() - start

    def measure(self) -> dict[str, object]:
        """Time whole steps."""
        seconds = [self.step() for _ in range(self.args.warmup + self.args.steps)][self.args.warmup :]
        return {
            "workload": self.text,
            "mode": f"pytorch {torch.__version__} {self.args.mode}",
            "precision": self.args.precision,
            "params": sum(p.numel() for p in self.model.parameters()),
            "step_ms": round(1e3 * statistics.median(seconds), 3),
            "min_step_ms": round(1e3 * min(seconds), 3),
        }


def out_of_time(*_: object) -> None:
    """Leave the GPU to the timings."""
    raise KeyboardInterrupt


def prepare(args: argparse.Namespace) -> list[Workload]:
    """Build and compile the workloads, leaving out those that fail or come too late."""
    ready = []
    signal.signal(signal.SIGALRM, out_of_time)
    signal.alarm(max(args.prepare_within, 1))
    with suppress(KeyboardInterrupt):
        for text in args.workloads:
            try:
                workload = Workload(text, args)
                if args.mode == "compiled":
                    workload.step()
                ready.append(workload)
            except Exception:  # the other workloads still count
                traceback.print_exc()
            torch.cuda.empty_cache()
    signal.alarm(0)
    return ready


def main() -> None:
    """Prepare beside other users of the lock, and time alone."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+")
    parser.add_argument("--mode", choices=["eager", "compiled"], default="eager")
    parser.add_argument("--precision", choices=["float32", "tf32", "bfloat16"], default="float32")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--warmup", type=int, default=3)
    parser.add_argument("--lock", default=__file__, help="the file that stands for the GPU")
    parser.add_argument("--prepare-within", type=int, default=3600, metavar="SECONDS")
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = args.precision != "float32"
    torch.backends.cudnn.benchmark = True
    with open(args.lock) as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        ready = prepare(args)
        fcntl.flock(lock, fcntl.LOCK_UN)
        fcntl.flock(lock, fcntl.LOCK_EX)
        for workload in ready:
            print(json.dumps(workload.measure()), flush=True)
            torch.cuda.empty_cache()
    if len(ready) < len(args.workloads):
        sys.exit(f"only {len(ready)} of {len(args.workloads)} workloads were ready in time")


if __name__ == "__main__":
    main()
