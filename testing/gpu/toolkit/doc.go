// Package toolkit tests what NVIDIA's real libraries do without a GPU. The
// script testing/gpu/run installs them, and builds this package against each
// CUDA release's headers.
package toolkit
