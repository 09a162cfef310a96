//go:build !amd64 && !arm64

package workers

// Other processors keep their mode.

func flushDenormals() (former uint32) { return 0 }

func setFloatMode(uint32) {}

func pause() {}
