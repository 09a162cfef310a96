"""Turn cases on standard input into the lines of gradients.jsonl. TestUpdateAnswers runs this."""

import json
import sys

import torch
import torch.nn.functional as F

import twins


def solve(case: dict, dtype: torch.dtype) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """Return the loss and the flat gradients of one case."""
    leaves = {
        name: torch.tensor(values, dtype=dtype).reshape(case["shapes"][name]).requires_grad_(name in case["params"])
        for name, values in case["values"].items()
    }
    if case["torch"].startswith("model:"):
        loss = getattr(twins, case["torch"].removeprefix("model:"))(leaves)
    else:
        loss = eval(case["torch"], {"torch": torch, "F": F}, leaves)
        if "R" in leaves:
            loss = (loss.flatten() * leaves["R"].flatten()).sum()
    loss.backward()
    return loss.detach(), {name: leaves[name].grad.flatten() for name in case["params"]}


for line in sys.stdin:
    case = json.loads(line)
    loss, grads = solve(case, torch.float64)
    loss32, grads32 = solve(case, torch.float32)
    pairs = [(loss32, loss), *((grads32[name], grads[name]) for name in grads)]
    error32 = max(((got - want).abs().max() / want.abs().max().clamp(min=1e-2)).item() for got, want in pairs)
    # One float32 rounding of a softmax is magnified by the scale put on its logits.
    floor = 3e-3 if case["name"].endswith(("Big", "Huge", "Sharp")) else 2e-4
    row = {
        "name": case["name"],
        "rank": case["rank"],
        "loss": loss.item(),
        "tolerance32": float(f"{max(floor, 10 * error32):.1g}"),
        "grads": {name: [float(f"{x:.12g}") for x in g[:: len(g) // 128 | 1].tolist()] for name, g in grads.items()},
    }
    print(json.dumps(row, separators=(",", ":")))
