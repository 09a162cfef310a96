"""Times the benchmark models in PyTorch on one GPU, as `ddptrain bench step --device cuda` does.

A step copies a fresh batch to the GPU, runs forward, backward and fused Adam in
full float32, and reads the loss. It prints one JSON line for each model.
"""

import argparse
import json
import statistics
import time

import torch
import torch.nn.functional as F
from torch_train import SIZES, build_batch, build_model


def benchmark(name: str, args: argparse.Namespace) -> dict[str, object]:
    """Time whole training steps of one model."""
    torch.manual_seed(0)
    size = SIZES[name]
    model = build_model(name, size.width, size.depth).to(args.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, fused=True)
    seconds = []
    for _ in range(args.warmup + args.steps):
        inputs, labels = build_batch(name, size.batch)
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs.to(args.device)), labels.to(args.device))
        loss.backward()
        optimizer.step()
        value = loss.item()  # waits for the whole step
        seconds.append(time.perf_counter() - start)
    timed = seconds[args.warmup :]
    return {
        "model": name,
        "mode": f"pytorch {torch.__version__} on {args.device}",
        "params": sum(p.numel() for p in model.parameters()),
        "step_ms": round(1e3 * statistics.median(timed), 3),
        "min_step_ms": round(1e3 * min(timed), 3),
        "loss": round(value, 5),
    }


def main() -> None:
    """Time the three models."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--warmup", type=int, default=20)
    args = parser.parse_args()
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    for name in ("mlp", "cnn", "gpt"):
        print(json.dumps(benchmark(name, args)), flush=True)


if __name__ == "__main__":
    main()
