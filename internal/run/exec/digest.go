package exec

import (
	"hash/maphash"
	"sync"
)

// digestChunk is as much as is worth hashing on a goroutine of its own.
const digestChunk = 2 << 20

var digestSeed = maphash.MakeSeed()

// digest tells versions of some memory apart, within one process.
func digest(memory []byte) uint64 {
	if len(memory) <= digestChunk {
		return maphash.Bytes(digestSeed, memory)
	}
	return digestHalves(memory)
}

func digestHalves(memory []byte) uint64 {
	var halves [2]uint64
	var first sync.WaitGroup
	first.Go(func() { halves[0] = digest(memory[:len(memory)/2]) })
	halves[1] = digest(memory[len(memory)/2:])
	first.Wait()
	return maphash.Comparable(digestSeed, halves)
}
