//go:build !amd64

package spatial

import "github.com/lockstep/lockstep/internal/prim"

const amd64Only = "spatial: vector kernels need amd64"

func poolVectors(prim.DType, Pooling, *Windows)      { panic(amd64Only) }
func transformVectors(prim.DType, Transform, *Tiles) { panic(amd64Only) }
