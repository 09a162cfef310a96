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

// Each level needs all that the one before it does. AVX2 includes FMA, F16C
// and BMI2; AVX512 means the F, DQ, BW and VL subsets.
const (
	Portable Level = iota
	AVX2
	AVX512
)

// variable names the environment variable that lowers the active level.
const variable = "DDP_ISA"

var names = []string{"portable", "avx2", "avx512"}

func (l Level) String() string { return names[l] }

// Available returns the levels that this CPU can run, lowest first.
func Available() []Level { return []Level{Portable, AVX2, AVX512}[:best()+1] }

// Active returns the level that DDP_ISA names. If it is unset, or Check
// refuses it, Active returns the best level that the CPU has.
func Active() Level {
	level, _ := choose(os.Getenv(variable), best())
	return level
}

// Check reports a DDP_ISA that is malformed or that this CPU cannot run.
func Check() error {
	_, err := choose(os.Getenv(variable), best())
	return err
}

func choose(name string, limit Level) (Level, error) {
	if name == "" {
		return limit, nil
	}
	index := slices.Index(names, name)
	if index < 0 {
		return limit, fmt.Errorf("%s=%q names no instruction set: use portable, avx2 or avx512, or unset it", variable, name)
	}
	if Level(index) > limit {
		return limit, fmt.Errorf("%s=%s, but the best that this CPU runs is %s: use that, or unset it", variable, name, limit)
	}
	return Level(index), nil
}

func best() Level {
	x86 := &cpu.X86
	switch {
	// Package cpu does not report F16C, which every CPU with AVX2 and FMA has.
	case runtime.GOARCH != "amd64" || !x86.HasAVX2 || !x86.HasFMA || !x86.HasBMI2:
		return Portable
	case x86.HasAVX512F && x86.HasAVX512DQ && x86.HasAVX512BW && x86.HasAVX512VL:
		return AVX512
	}
	return AVX2
}
