// Package nccl runs a group's collectives on GPUs: on device memory for the
// CUDA device, and on Go slices as a backend of package comm. It needs Linux,
// cgo and the build tag gpu.
package nccl

import "errors"

// ErrNotBuilt says how to get a program that can use GPUs.
var ErrNotBuilt = errors.New("this program was built without CUDA and NCCL: on Linux, with cgo and CUDA's headers, build it with `go build -tags gpu` (see docs/gpu.md)")
