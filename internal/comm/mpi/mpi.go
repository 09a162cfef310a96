// Package mpi carries links over the system's MPI library, in builds with
// -tags mpi. It uses non-blocking point-to-point calls and leaves the summing
// to its caller, because MPI's own reductions promise no order.
package mpi

import "errors"

// ErrNotBuilt is what a build without MPI answers.
var ErrNotBuilt = errors.New("this program was built without MPI; install an MPI library and build it with -tags mpi, or use the backend auto, which also runs under mpirun")
