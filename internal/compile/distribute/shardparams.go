package distribute

import (
	"slices"
	"sort"

	"github.com/lockstep/lockstep/internal/program"
)

const (
	// A gathered bucket is dropped, and gathered anew, when this many others have
	// been gathered since its last use; but at most maxGathers times a step,
	// lest a recurrent net gather at every time step.
	gatherGap  = 2
	maxGathers = 4
)

// shardParams keeps only this rank's part of every weight and gradient. Whole
// buckets become temporary values, which the arena frees after their last use.
func (d *draft) shardParams() {
	d.scatter()
	d.scatterEveryRun()
	d.gatherWeights()
	for _, n := range d.nodes {
		if n.role != measuring && n.role != updating {
			continue
		}
		for operand := range n.Operands() {
			switch operand.Buffer {
			case d.flat.gradients:
				move(operand, d.Gradients, n.bucket.inShard(0))
			case d.flat.weights:
				move(operand, d.Weights, n.bucket.inShard(0))
			}
		}
	}
}

// bucketAt returns the bucket that holds a flat offset.
func (l *Layout) bucketAt(offset int) *Bucket {
	return l.Buckets[sort.Search(len(l.Buckets), func(i int) bool { return l.Buckets[i].Hi > offset })]
}

// scatterEveryRun sends the gradients in every run, since no rank has room to
// accumulate whole ones. Each run writes them afresh, and what accumulates is
// this rank's part of their mean.
func (d *draft) scatterEveryRun() {
	type key struct {
		flat   *program.Buffer
		bucket *Bucket
	}
	temporaries := map[key]*program.Buffer{}
	localise := func(nodes ...node) []node {
		for _, n := range nodes {
			for operand := range n.Operands() {
				flat := operand.Buffer
				if flat != d.flat.gradients && flat != d.flat.packed {
					continue
				}
				b := d.bucketAt(operand.Offset)
				if temporaries[key{flat, b}] == nil {
					temporaries[key{flat, b}] = &program.Buffer{Name: flat.Name + " of " + b.Name, DType: flat.DType, Len: b.Hi - b.Lo}
				}
				move(operand, temporaries[key{flat, b}], -b.Lo)
				if operand.Mode == program.AddIfAccumulating {
					operand.Mode = program.Overwrite
				}
			}
		}
		return nodes
	}
	first, last := map[*Bucket]*program.Instr{}, map[*Bucket]*program.Instr{}
	for _, n := range d.nodes {
		if n.role == sending || n.role == receiving {
			last[n.bucket] = n.Instr
			if first[n.bucket] == nil {
				first[n.bucket] = n.Instr
			}
		}
	}
	d.rewrite(func(n node) []node {
		switch n.role {
		case measuring, updating:
			return []node{n}
		case checking:
			n.Phase, n.Out[0].Mode = program.Always, program.AddIfAccumulating
		case sending, receiving:
			n.Phase = program.Always
		}
		nodes, b := []node{n}, n.bucket
		if first[b] == n.Instr {
			nodes = append(n.tag().on(d.clearPadding(b)...), n)
		}
		if last[b] == n.Instr {
			own := b.OwnHi - b.OwnLo
			sum := program.Contiguous(d.Gradients, b.Shard, own).With(program.AddIfAccumulating)
			nodes = append(nodes, n.tag().on(program.Copy(sum, program.Contiguous(d.flat.gradients, b.OwnLo, own)))...)
		}
		return localise(nodes...)
	})
}

// clearPadding zeroes what lies between a bucket's gradients.
func (d *draft) clearPadding(b *Bucket) (fills program.Program) {
	for i, p := range b.Params {
		from, to := p.Offset+p.Len(), b.Hi
		if i+1 < len(b.Params) {
			to = b.Params[i+1].Offset
		}
		if from < to {
			fills = append(fills, program.Fill(program.Contiguous(d.flat.gradients, from, to-from), 0))
		}
	}
	return fills
}

// gatherWeights gathers each bucket before the computations that read it.
func (d *draft) gatherWeights() {
	type gather struct {
		buffer         *program.Buffer
		times, lastUse int
	}
	gathers, issued := map[*Bucket]gather{}, 0
	var nodes []node
	// Gathers go right after the computation before, ahead of any reduction that
	// follows that. Otherwise no prefetch could pass the reduction.
	at := 0
	for _, n := range d.nodes {
		if n.role != computing {
			nodes = append(nodes, n)
			continue
		}
		for i := range n.In {
			operand := &n.In[i]
			if operand.Buffer != d.flat.weights {
				continue
			}
			b := d.bucketAt(operand.Offset)
			g := gathers[b]
			if g.times == 0 || issued-g.lastUse >= gatherGap && g.times < maxGathers {
				g.buffer, g.times = &program.Buffer{Name: "weights of " + b.Name, DType: d.DType, Len: b.Hi - b.Lo}, g.times+1
				added := d.gather(b, g.buffer)
				nodes, at, issued = slices.Insert(nodes, at, added...), at+len(added), issued+1
			}
			g.lastUse = issued
			gathers[b] = g
			move(operand, g.buffer, -b.Lo)
		}
		nodes = append(nodes, n)
		at = len(nodes)
	}
	d.nodes = nodes
}

func (d *draft) gather(b *Bucket, into *program.Buffer) []node {
	own := b.OwnHi - b.OwnLo
	start, wait := d.carry(b, program.AllGather, d.owners(b.Scope), whole(into))
	start.Collective.Limited = true
	fill := program.Copy(program.Contiguous(into, b.OwnLo-b.Lo, own), program.Contiguous(d.Weights, b.Shard, own))
	return tag{role: gathering, phase: program.Always, label: b.Name, bucket: b}.on(fill, start, wait)
}
