"""Writes PyTorch's answers for the tests of ddp/nn: python pytorch.py > pytorch.jsonl

Each line holds one case's operands, its result, and the gradients of the sum of the
result's elements, each with a weight. Operands are exact in float32, and the work is
done in float64, so that one answer serves both types.
"""

import json
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

torch.set_default_dtype(torch.float64)


def r(*shape: int, scale: float = 1) -> Tensor:
    return (torch.randn(shape) * 32 * scale).round() / 32


def ints(rows: list[int] | list[list[int]]) -> Tensor:
    return torch.tensor(rows)


def encode(x: Tensor) -> dict[str, object]:
    data = [float(f"{value:.14g}") for value in x.flatten().tolist()]
    return {"shape": list(x.shape), "integer": not x.is_floating_point(), "data": data}


def case(name: str, function: Callable[..., Tensor], *operands: Tensor) -> None:
    floats = [x.requires_grad_() for x in operands if x.is_floating_point()]
    result = function(*operands)
    weights = r(*result.shape) + 0.5 / 32
    grads = torch.autograd.grad((result * weights).sum(), floats)
    line = {
        "name": name,
        "operands": [encode(x) for x in operands],
        "result": encode(result),
        "weights": encode(weights),
        "grads": [encode(grad) for grad in grads],
    }
    print(json.dumps(line, separators=(",", ":")))


def rotary(x: Tensor, frequencies: Tensor) -> Tensor:
    angles = torch.outer(torch.arange(x.shape[2]), frequencies).repeat(1, 2)
    first, second = x.chunk(2, -1)
    return x * angles.cos() + torch.cat([-second, first], -1) * angles.sin()


def attend(q: Tensor, k: Tensor, v: Tensor, real: Tensor | None = None, causal: bool = False, scale: float | None = None) -> Tensor:
    seen = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool)
    seen = seen.tril() if causal else seen
    seen = seen if real is None else seen & (real != 0)[:, None, None]
    return F.scaled_dot_product_attention(q, k, v, seen, scale=scale, enable_gqa=True)


def lstm(x: Tensor, first: Tensor, second: Tensor, bias: Tensor | None = None, *state: Tensor) -> Tensor:
    layer = torch.nn.LSTM(x.shape[2], second.shape[1], bias=bias is not None, batch_first=True)
    weights = {"weight_ih_l0": first, "weight_hh_l0": second}
    if bias is not None:
        weights |= {"bias_ih_l0": bias, "bias_hh_l0": torch.zeros_like(bias)}
    y, (h, c) = torch.func.functional_call(layer, weights, (x, tuple(s[None] for s in state) or None))
    return torch.cat([y.flatten(1), h[0], c[0]], 1)


def cross_entropy(**options: object) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda logits, targets: F.cross_entropy(logits.movedim(-1, 1), targets, **options)


def main() -> None:
    torch.manual_seed(1)
    edges = [-30.0, -6, -1.5, -0.25, 0, 0.25, 1, 3, 6, 6.5, 30]
    for name, activation in {
        "GELU": F.gelu,
        "GELUTanh": lambda x: F.gelu(x, approximate="tanh"),
        "SiLU": F.silu,
        "ReLU": F.relu,
        "ReLU6": F.relu6,
    }.items():
        case(name, activation, torch.tensor(edges))
    case("Scale", lambda x: x * -0.3, r(2, 3))
    case("Add", torch.add, r(2, 1, 3), r(4, 1))
    case("Mul", torch.mul, r(3), r(2, 2, 3))
    case("Mul by a scalar", torch.mul, r(2, 3), r())
    case("Reshape", lambda x: x.reshape(3, -1), r(2, 3, 2))
    case("Slice", lambda x: x[:, 1:3], r(2, 4, 2))
    case("Select", lambda x: x[..., -1], r(2, 3))
    case("Split", lambda x: x[:, :2] * x[:, 4:] + x[:, 2:4], r(2, 6))
    case("Concat", lambda x, y: torch.cat([x, y, x], -1), r(2, 1), r(2, 3))
    case("Linear", F.linear, r(2, 3, 4), r(5, 4), r(5))
    case("Linear of a vector", F.linear, r(4), r(3, 4))
    case("Linear to one unit", F.linear, r(3, 4), r(1, 4), r(1))
    case("Embedding", F.embedding, ints([[4, 0, 4], [1, 2, 4]]), r(5, 3))
    case("Embedding of sliced ids", lambda ids, table: table[ids[:, 1:]], ints([[9, 0, 4], [9, 2, 4]]), r(5, 3))
    case("Embedding of positions", lambda ids, table: table[:3].expand(2, 3, 2), ints([[7, 7, 7], [8, 8, 8]]), r(4, 2))
    case("LayerNorm", lambda x, gain, bias: F.layer_norm(x, (5,), gain, bias, 0.01), r(2, 3, 5), r(5), r(5))
    case("LayerNorm with a bias alone", lambda x, bias: F.layer_norm(x, (5,), None, bias), r(2, 5), r(5))
    case("RMSNorm", lambda x, gain: F.rms_norm(x, (5,), gain, 0.01), r(2, 3, 5), r(5))
    case("RMSNorm with no gain", lambda x: F.rms_norm(x, (5,), None, 1e-6), r(5))
    case("SplitHeads", lambda x: x.unflatten(2, (3, 2)).transpose(1, 2), r(2, 2, 6))
    case("MergeHeads", lambda x: x.transpose(1, 2).flatten(2), r(2, 3, 2, 2))
    case("Rotary", lambda x: rotary(x, 100.0 ** (-torch.arange(0, 6, 2) / 6)), r(2, 2, 4, 6))
    case("RotaryWith", lambda x: rotary(x, torch.tensor([0.5, 0.125])), r(1, 2, 3, 4))
    case("Attention", attend, r(2, 2, 3, 4), r(2, 2, 5, 4), r(2, 2, 5, 3))
    case("Attention causal and grouped", lambda *x: attend(*x, causal=True), r(1, 4, 5, 4), r(1, 2, 5, 4), r(1, 2, 5, 4))
    case("Attention padded", lambda *x: attend(*x, scale=0.3), r(2, 2, 3, 2), r(2, 1, 3, 2), r(2, 1, 3, 2), ints([[5, 9, 0], [2, 0, 0]]))
    case("Attention padded on the left", lambda *x: attend(*x, causal=True), *(r(1, 2, 4, 2) for _ in "qkv"), ints([[0, 0, 3, 1]]))
    case("Conv2D", F.conv2d, r(2, 2, 4, 4), r(3, 2, 2, 3), r(3))
    case("Conv2D grouped", lambda x, w: F.conv2d(x, w, None, (2, 1), (1, 2), (1, 2), 2), r(1, 4, 5, 4), r(6, 2, 3, 2))
    case("Conv2D depthwise", lambda x, w, b: F.conv2d(x, w, b, 2, 1, 1, 3), r(2, 3, 5, 4), r(3, 1, 3, 3), r(3))
    case("Conv2D depthwise with a multiplier", lambda x, w: F.conv2d(x, w, groups=2), r(1, 2, 4, 4), r(4, 1, 3, 3))
    case("ConvTranspose2D", lambda x, w, b: F.conv_transpose2d(x, w, b, 2, 1, (1, 0)), r(2, 2, 3, 2), r(2, 3, 3, 3), r(3))
    case("ConvTranspose2D grouped", lambda x, w: F.conv_transpose2d(x, w, groups=2, dilation=(2, 1)), r(1, 4, 2, 3), r(4, 3, 2, 2))
    case("AvgPool2D", lambda x: F.avg_pool2d(x, 2), r(1, 2, 5, 4))
    case("AvgPool2D padded", lambda x: F.avg_pool2d(x, (3, 2), (2, 1), 1), r(2, 1, 4, 3))
    case("GlobalAvgPool2D", lambda x: x.mean((2, 3)), r(2, 3, 2, 3))
    case("LSTM", lstm, r(2, 4, 3), r(8, 3), r(8, 2))
    case("LSTM from a state", lstm, r(2, 3, 3), r(8, 3), r(8, 2), r(8), r(2, 2), r(2, 2))
    case("CrossEntropy", cross_entropy(), r(2, 3, 4), ints([[3, -100, 0], [1, 1, -100]]))
    case("CrossEntropy of large logits", cross_entropy(), r(3, 4, scale=300), ints([0, 1, 2]))
    case("CrossEntropy smoothed", cross_entropy(ignore_index=0, label_smoothing=0.2), r(4, 3), ints([2, 0, 1, 2]))
    case("CrossEntropy summed", cross_entropy(reduction="sum"), r(3, 4), ints([3, -100, 0]))
    case("CrossEntropy unreduced", cross_entropy(reduction="none"), r(2, 2, 3), ints([[2, -100], [0, 1]]))
    case("BCEWithLogits", F.binary_cross_entropy_with_logits, torch.tensor(edges), torch.arange(11) / 16)
    case("BCEWithLogits of integers", lambda x, y: F.binary_cross_entropy_with_logits(x, y.double(), reduction="none"), r(2, 2), ints([[0, 1], [1, 0]]))
    case("Recompute", lambda x, w: F.linear(F.silu(F.linear(x, w)), w), r(2, 3), r(3, 3))


main()
