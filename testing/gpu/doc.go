// Package gpu holds the tests of the CUDA device and of NCCL. They need the
// build tag gpu, and run on a real GPU or on the stand-in in ./standin; the
// script ./run does all of it with no GPU.
package gpu
