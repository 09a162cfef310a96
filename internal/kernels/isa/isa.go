// Package isa chooses the instruction set that the CPU kernels use.
package isa

import (
	"fmt"
	"os"
	"runtime"
	"slices"

	"golang.org/x/sys/cpu"
)

// Level is an instruction set that kernels are written for.
type Level uint8

// AVX2 includes FMA, F16C and BMI2; AVX512 means that and the F, DQ, BW and VL
// subsets. Every arm64 processor has NEON.
const (
	Portable Level = iota
	AVX2
	AVX512
	NEON
	// Count is one more than the last Level.
	Count
)

// variable names the environment variable that lowers the active level.
const variable = "DDP_ISA"

var names = [Count]string{"portable", "avx2", "avx512", "neon"}

func (l Level) String() string { return names[l] }

// Available returns the levels that this CPU can run, lowest first.
func Available() []Level {
	x86 := &cpu.X86
	switch {
	case runtime.GOARCH == "arm64":
		return []Level{Portable, NEON}
	// Package cpu does not report F16C, which every CPU with AVX2 and FMA has.
	case runtime.GOARCH != "amd64" || !x86.HasAVX2 || !x86.HasFMA || !x86.HasBMI2:
		return []Level{Portable}
	case x86.HasAVX512F && x86.HasAVX512DQ && x86.HasAVX512BW && x86.HasAVX512VL:
		return []Level{Portable, AVX2, AVX512}
	}
	return []Level{Portable, AVX2}
}

// Active returns the level that DDP_ISA names. If it is unset, or Check
// refuses it, Active returns the best level that the CPU has.
func Active() Level {
	level, _ := choose(os.Getenv(variable), Available())
	return level
}

// Check reports a DDP_ISA that is malformed or that this CPU cannot run.
func Check() error {
	_, err := choose(os.Getenv(variable), Available())
	return err
}

func choose(name string, available []Level) (Level, error) {
	best, index := available[len(available)-1], slices.Index(names[:], name)
	switch {
	case name == "":
		return best, nil
	case index < 0:
		return best, fmt.Errorf("%s=%q names no instruction set: use portable, avx2, avx512 or neon, or unset it", variable, name)
	case !slices.Contains(available, Level(index)):
		return best, fmt.Errorf("%s=%s, but the best that this CPU runs is %s: use that, or unset it", variable, name, best)
	}
	return Level(index), nil
}
