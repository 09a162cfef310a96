"""Write PyTorch's answers for the optimizer tests: python pytorch.py > pytorch.json"""

import json

import torch
from torch.optim import SGD, Adam, AdamW, lr_scheduler

SIZE, STEPS = 37, 12


def cosine(optimizer):
    """WithCosineSchedule(4, 11, 0.1), for a learning rate of 0.05."""
    warmup = lr_scheduler.LinearLR(optimizer, start_factor=1 / 4, total_iters=3)
    decay = lr_scheduler.CosineAnnealingLR(optimizer, T_max=7, eta_min=0.005)
    return lr_scheduler.SequentialLR(optimizer, [warmup, decay], milestones=[4])


CASES = {
    "sgd": (SGD, {}),
    "sgd decay": (SGD, {"weight_decay": 0.1}),
    "momentum": (SGD, {"momentum": 0.9, "weight_decay": 0.01}),
    "nesterov": (SGD, {"momentum": 0.8, "nesterov": True, "weight_decay": 0.01}),
    "adam": (Adam, {}),
    "adam tuned": (Adam, {"betas": (0.7, 0.95), "eps": 1e-3, "weight_decay": 0.1}),
    "adamw": (AdamW, {}),
    "adamw cosine": (AdamW, {"weight_decay": 0.3}),
    "adam set rate": (Adam, {}),
}

torch.manual_seed(0)
# Drawn as float32, so that both types start from the same numbers.
start = torch.randn(SIZE).double()
grads = (torch.randn(STEPS, SIZE) * torch.logspace(-6, 2, SIZE)).double()
grads[:, 5] = 0
weights = {}
for name, (kind, settings) in CASES.items():
    w = start.clone().requires_grad_()
    optimizer = kind([w], lr=0.05, **settings)
    schedule = cosine(optimizer) if "cosine" in name else None
    for step, g in enumerate(grads):
        if "set rate" in name and step == 6:
            optimizer.param_groups[0]["lr"] = 0.002
        w.grad = g.clone()
        optimizer.step()
        if schedule:
            schedule.step()
    weights[name] = w.tolist()
print(json.dumps({"torch": torch.__version__, "start": start.tolist(), "grads": grads.tolist(), "weights": weights}))
