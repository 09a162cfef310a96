package allreduce

import (
	"context"
	"fmt"
	"reflect"

	"github.com/lockstep/lockstep/internal/comm"
	"github.com/lockstep/lockstep/internal/prim"
)

// Element is a type that collectives carry.
type Element interface {
	~float32 | ~float64 | ~int | ~int32 | ~int64 | ~uint8
}

// Op is a way to combine the ranks' elements.
type Op uint8

const (
	// Sum adds in rank order. Integers wrap around.
	Sum = Op(comm.Sum)
	// Mean is Sum times 1/WorldSize. It is refused for integers.
	Mean = Op(comm.Mean)
	// Max takes the largest element, or NaN if there is one.
	Max = Op(comm.Max)
	// Min takes the smallest element, or NaN if there is one.
	Min = Op(comm.Min)
)

// String returns "sum", "mean", "max" or "min".
func (op Op) String() string { return comm.Op(op).String() }

// AllReduce replaces each element of data, on every rank, by op over all ranks.
func AllReduce[T Element](ctx context.Context, g *Group, data []T, op Op) error {
	return allReduce(data, op).run(ctx, g)
}

// StartAllReduce starts an [AllReduce] and returns at once.
func StartAllReduce[T Element](ctx context.Context, g *Group, data []T, op Op) *Work {
	return allReduce(data, op).start(ctx, g)
}

// Broadcast replaces data, on every rank, by that of the rank root.
func Broadcast[T Element](ctx context.Context, g *Group, data []T, root int) error {
	return broadcast(data, root).run(ctx, g)
}

// StartBroadcast starts a [Broadcast] and returns at once.
func StartBroadcast[T Element](ctx context.Context, g *Group, data []T, root int) *Work {
	return broadcast(data, root).start(ctx, g)
}

// AllGather fills dst with every rank's src, in rank order. dst must be
// WorldSize times as long as src, which may lie inside it.
func AllGather[T Element](ctx context.Context, g *Group, dst, src []T) error {
	return allGather(g, dst, src).run(ctx, g)
}

// StartAllGather starts an [AllGather] and returns at once.
func StartAllGather[T Element](ctx context.Context, g *Group, dst, src []T) *Work {
	return allGather(g, dst, src).start(ctx, g)
}

// ReduceScatter combines src over all ranks as [AllReduce] does, and gives rank
// r only the r-th part of the result, in dst. src must be WorldSize times as
// long as dst. It is left as it was, unless dst is this rank's own part of it.
func ReduceScatter[T Element](ctx context.Context, g *Group, dst, src []T, op Op) error {
	return reduceScatter(g, dst, src, op).run(ctx, g)
}

// StartReduceScatter starts a [ReduceScatter] and returns at once.
func StartReduceScatter[T Element](ctx context.Context, g *Group, dst, src []T, op Op) *Work {
	return reduceScatter(g, dst, src, op).start(ctx, g)
}

func allReduce[T Element](data []T, op Op) call {
	return call{kind: comm.AllReduce, op: op, elem: elemOf[T](), data: prim.Bytes(data)}
}

func broadcast[T Element](data []T, root int) call {
	return call{kind: comm.Broadcast, root: root, elem: elemOf[T](), data: prim.Bytes(data)}
}

func allGather[T Element](g *Group, dst, src []T) call {
	return call{
		kind: comm.AllGather, elem: elemOf[T](), data: prim.Bytes(dst), part: prim.Bytes(src),
		err: checkParts(g, "all-gather: dst", len(dst), len(src)),
	}
}

func reduceScatter[T Element](g *Group, dst, src []T, op Op) call {
	return call{
		kind: comm.ReduceScatter, op: op, elem: elemOf[T](), data: prim.Bytes(src), part: prim.Bytes(dst),
		err: checkParts(g, "reduce-scatter: src", len(src), len(dst)),
	}
}

func checkParts(g *Group, what string, whole, part int) error {
	if err := g.usable(); err != nil || whole == part*g.WorldSize() {
		return err
	}
	return fmt.Errorf("%s has %d elements; it needs %d, that is %d for each of %d ranks", what, whole, part*g.WorldSize(), part, g.WorldSize())
}

func elemOf[T Element]() comm.Elem {
	switch t := reflect.TypeFor[T](); {
	case t.Kind() == reflect.Float32:
		return comm.Float32
	case t.Kind() == reflect.Float64:
		return comm.Float64
	case t.Kind() == reflect.Uint8:
		return comm.Uint8
	case t.Size() == 4:
		return comm.Int32
	}
	return comm.Int64
}
