"""Write pytorch.safetensors: a small network with a tensor of each float type, and its answer."""

import torch
from safetensors.torch import save_file

torch.manual_seed(0)
net = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Tanh(), torch.nn.Linear(5, 2)).double()
types = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
tensors = {name: value.to(dtype) for (name, value), dtype in zip(net.state_dict().items(), types)}
net.load_state_dict(tensors)
x = torch.tensor([[1, -2, 3], [0.5, 0, -1]], dtype=torch.float64)
tensors["huge"] = torch.tensor([1, 1e300], dtype=torch.float64)
tensors["counts"] = torch.tensor([1, 2])
save_file(tensors, "pytorch.safetensors", {"format": "pt", "output": str(net(x).flatten().tolist())})
