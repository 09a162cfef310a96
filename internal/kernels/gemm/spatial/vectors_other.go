//go:build !amd64 && !arm64

package spatial

import "github.com/lockstep/lockstep/internal/prim"

const noAssembly = "spatial: no assembly on this architecture"

func poolVectors(prim.DType, Pooling, *Windows)      { panic(noAssembly) }
func transformVectors(prim.DType, Transform, *Tiles) { panic(noAssembly) }
