"""Write PyTorch's answer for lazy_test.go: python lazy.py > lazy.json"""

import json

import torch

ROWS, WIDTH, PICKS, STEPS = 90, 7, 6, 6
RUNS = 4  # of a step: two ranks, each of which accumulates once


def wave(phase: float, *shape: int) -> torch.Tensor:
    i = torch.arange(torch.Size(shape).numel(), dtype=torch.float64)
    return (0.3 * torch.sin(phase + 1.3 * (i * i % 31))).reshape(shape)


table, layer = wave(1, ROWS, WIDTH).requires_grad_(), wave(2, WIDTH, 3).requires_grad_()
lazy = torch.optim.SparseAdam([table], lr=0.05, eps=1e-3)
dense = torch.optim.Adam([layer], lr=0.02, eps=1e-3)
# The last row of each run is looked up, but has no gradient.
mask = torch.ones(PICKS, 3, dtype=torch.float64)
mask[-1] = 0
for step in range(STEPS):
    for run in range(RUNS):
        rows = torch.tensor([(11 * step + 5 * run + i * i * 4) % 45 * 2 for i in range(PICKS)])
        picked = torch.nn.functional.embedding(rows, table, sparse=True)
        ((torch.tanh(picked @ layer + 1) * mask).square().sum() / 2).backward()
    for optimizer in (lazy, dense):
        optimizer.step()
        optimizer.zero_grad()
print(json.dumps({"torch": torch.__version__, "table": table.flatten().tolist(), "layer": layer.flatten().tolist()}))
