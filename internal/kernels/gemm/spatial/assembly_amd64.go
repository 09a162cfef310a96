package spatial

import (
	"github.com/lockstep/lockstep/internal/kernels/isa"
	"github.com/lockstep/lockstep/internal/prim"
)

func installAssembly(all *[isa.Count][2]Set) {
	all[isa.AVX2][prim.Float32].useAVX2Float32()
	all[isa.AVX2][prim.Float64].useAVX2Float64()
	all[isa.AVX512][prim.Float32].useAVX512Float32()
	all[isa.AVX512][prim.Float64].useAVX512Float64()
}
