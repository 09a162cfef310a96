"""OpenBLAS twin of BenchmarkMatMul in internal/run/device/cpu/matrix.

It times the three products of dense layers, named batch x inputs x outputs, with cold
weights or weight gradients, and prints lines like those of `go test -bench MatMul`.
It needs NumPy and OpenBLAS. OPENBLAS_CORETYPE=Haswell holds OpenBLAS to AVX2.
"""

import argparse
import ctypes
import ctypes.util
import itertools
import re
import statistics
import sys
import time
from collections.abc import Callable

import numpy as np

LAYERS = [
    (128, 784, 1024), (128, 1024, 1024), (128, 1024, 10), (1024, 256, 256), (1024, 256, 768), (1024, 256, 1024),
    (1024, 1024, 256), (64, 3136, 256), (32, 384, 1024), (1, 1024, 1024), (8, 1024, 1024), (512, 2048, 2048),
    (100, 300, 500),
]  # fmt: skip
FORMS = ["XW", "dYWt", "XtdY", "XtdY+"]
ROW_MAJOR, PLAIN, TRANSPOSED = 101, 111, 112


def filled(shape: tuple[int, ...], dtype: type) -> np.ndarray:
    """Return random numbers that start at a cache line, as the Go benchmark's do."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    memory = np.empty(size + 64, np.uint8)
    array = memory[-memory.ctypes.data % 64 :][:size].view(dtype).reshape(shape)
    array[...] = np.random.default_rng(0).uniform(-1, 1, shape[-2:])
    return array


def product(blas: ctypes.CDLL, layer: tuple[int, int, int], form: str, args: argparse.Namespace) -> Callable[[], float]:
    """Return a function that times one product, each time with the next copy of the weights."""
    m, k, n = layer
    dtype, real, gemm = (
        (np.float64, ctypes.c_double, blas.cblas_dgemm) if args.float64 else (np.float32, ctypes.c_float, blas.cblas_sgemm)
    )
    x, y = filled((m, k), dtype), filled((m, n), dtype)
    copies = max((args.cold << 20) // (k * n * x.itemsize), 1)
    weights = itertools.cycle(filled((copies, k, n), dtype))

    def matrix(array: np.ndarray) -> tuple[ctypes.c_void_p, int]:
        return ctypes.c_void_p(array.ctypes.data), array.shape[1]

    def run() -> float:
        w = next(weights)
        if form == "XW":
            shape, a, b, c = (PLAIN, PLAIN, m, n, k), x, w, y
        elif form == "dYWt":
            shape, a, b, c = (PLAIN, TRANSPOSED, m, k, n), y, w, x
        else:
            shape, a, b, c = (TRANSPOSED, PLAIN, k, n, m), x, y, w
        call = (ROW_MAJOR, *shape, real(1), *matrix(a), *matrix(b), real(form == "XtdY+"), *matrix(c))
        start = time.perf_counter()
        gemm(*call)
        return time.perf_counter() - start

    return run


def main() -> None:
    """Time every layer and form whose name matches."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bench", type=re.compile, default="", help="time only the names that match this pattern")
    parser.add_argument("--seconds", type=float, default=1, help="time to spend on each")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--float64", action="store_true")
    parser.add_argument("--cold", type=int, default=64, help="MiB of copies that the weights go through")
    parser.add_argument("--library", default=ctypes.util.find_library("openblas"), help="path of libopenblas")
    args = parser.parse_args()
    if not args.library:
        sys.exit("OpenBLAS was not found: give its path with --library")
    blas = ctypes.CDLL(args.library)
    blas.openblas_set_num_threads(args.threads)

    for layer, form in itertools.product(LAYERS, FORMS):
        name = f"{'x'.join(map(str, layer))}/{form}"
        if not args.bench.search(name):
            continue
        run, deadline = product(blas, layer, form, args), time.perf_counter() + args.seconds
        seconds = [run()]
        while time.perf_counter() < deadline:
            seconds.append(run())
        median, gigaflop = statistics.median(seconds), 2e-9 * np.prod(layer)
        print(
            f"BenchmarkMatMul/{name:<22} {len(seconds):>7} {1e9 * median:>11.0f} ns/op"
            f" {gigaflop / median:>8.2f} GFLOP/s {gigaflop / min(seconds):>8.2f} best-GFLOP/s",
            flush=True,
        )


if __name__ == "__main__":
    main()
