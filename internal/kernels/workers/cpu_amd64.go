package workers

// flushDenormals sets flush-to-zero and denormals-are-zero in this thread's
// MXCSR, and returns its former value.
func flushDenormals() (former uint32)

// setFloatMode loads this thread's MXCSR.
func setFloatMode(mode uint32)

// pause tells the core that this thread is spinning.
func pause()
