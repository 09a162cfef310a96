package isa

import (
	"strings"
	"testing"
)

func TestChoose(t *testing.T) {
	for _, c := range []struct {
		name        string
		limit, want Level
		complaint   string
	}{
		{"", AVX512, AVX512, ""},
		{"avx2", AVX512, AVX2, ""},
		{"portable", AVX2, Portable, ""},
		{"avx512", AVX2, AVX2, "the best that this CPU runs is avx2"},
		{"sse", AVX2, AVX2, `DDP_ISA="sse"`},
	} {
		got, err := choose(c.name, c.limit)
		if got != c.want || (err != nil) != (c.complaint != "") || err != nil && !strings.Contains(err.Error(), c.complaint) {
			t.Errorf("choose(%q, %v) = %v, %v; want %v, %q", c.name, c.limit, got, err, c.want, c.complaint)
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
