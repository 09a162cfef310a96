//go:build amd64 || arm64

package workers

// flushDenormals makes this thread take denormal operands and results for zero,
// and returns its former mode. x86 is slow on them, and Arm must agree with x86.
func flushDenormals() (former uint32)

// setFloatMode loads this thread's MXCSR or FPCR.
func setFloatMode(mode uint32)

// pause tells the core that this thread is spinning.
func pause()
