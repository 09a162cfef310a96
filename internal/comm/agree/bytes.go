package agree

import (
	"context"
	"slices"

	"github.com/lockstep/lockstep/internal/comm"
	"github.com/lockstep/lockstep/internal/prim"
)

// Broadcast returns the root's bytes, whose length the other ranks need not know.
func Broadcast(group *comm.Comm, label string, data []byte, root int) ([]byte, error) {
	send := func(memory []byte) error {
		return group.Do(context.Background(), &comm.Request{Kind: comm.Broadcast, Elem: comm.Uint8, Root: root, Data: memory, Label: label})
	}
	length := []int64{int64(len(data))}
	if err := send(prim.Bytes(length)); err != nil {
		return nil, err
	}
	if group.Rank() != root {
		data = make([]byte, length[0])
	}
	return data, send(data)
}

// Gather returns every rank's bytes.
func Gather(group *comm.Comm, label string, own []byte) ([][]byte, error) {
	lengths := NewTable(group, label, 1)
	if err := lengths.Exchange(float64(len(own))); err != nil {
		return nil, err
	}
	padded := make([]byte, 1+int(slices.Max(lengths.cells)))
	copy(padded, own)
	all, err := gatherEqual(group, label, padded)
	for rank := range all {
		all[rank] = all[rank][:int(lengths.cells[rank])]
	}
	return all, err
}

// gatherEqual is Gather for bytes of one length.
func gatherEqual(group *comm.Comm, label string, own []byte) ([][]byte, error) {
	all := make([]byte, len(own)*group.WorldSize())
	copy(all[len(own)*group.Rank():], own)
	err := group.Do(context.Background(), &comm.Request{Kind: comm.AllGather, Elem: comm.Uint8, Data: all, Label: label})
	return slices.Collect(slices.Chunk(all, len(own))), err
}
