package spatial

import (
	"github.com/lockstep/lockstep/internal/kernels/isa"
	"github.com/lockstep/lockstep/internal/prim"
)

func installAssembly(all *[isa.Count][2]Set) {
	all[isa.NEON][prim.Float32].useNEONFloat32()
	all[isa.NEON][prim.Float64].useNEONFloat64()
}
