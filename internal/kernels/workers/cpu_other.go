//go:build !amd64

package workers

// Only x86 cores are slow on denormals, so others keep their mode.

func flushDenormals() (former uint32) { return 0 }

func setFloatMode(uint32) {}

func pause() {}
