package isa

import (
	"strings"
	"testing"
)

func TestChoose(t *testing.T) {
	x86, arm := []Level{Portable, AVX2, AVX512}, []Level{Portable, NEON}
	for _, c := range []struct {
		name      string
		available []Level
		want      Level
		complaint string
	}{
		{"", x86, AVX512, ""},
		{"", arm, NEON, ""},
		{"avx2", x86, AVX2, ""},
		{"portable", arm, Portable, ""},
		{"avx512", x86[:2], AVX2, "the best that this CPU runs is avx2"},
		{"neon", x86, AVX512, "the best that this CPU runs is avx512"},
		{"avx2", arm, NEON, "the best that this CPU runs is neon"},
		{"sse", x86[:2], AVX2, `DDP_ISA="sse"`},
	} {
		got, err := choose(c.name, c.available)
		if got != c.want || (err != nil) != (c.complaint != "") || err != nil && !strings.Contains(err.Error(), c.complaint) {
			t.Errorf("choose(%q, %v) = %v, %v; want %v, %q", c.name, c.available, got, err, c.want, c.complaint)
		}
	}
}

func TestVariableSelectsEachAvailableLevel(t *testing.T) {
	// This also fails a run that was started with a level that the CPU lacks.
	if err := Check(); err != nil {
		t.Fatal(err)
	}
	for _, level := range Available() {
		t.Setenv(variable, level.String())
		if got, err := Active(), Check(); got != level || err != nil {
			t.Errorf("with %v: got %v, %v", level, got, err)
		}
	}
}
