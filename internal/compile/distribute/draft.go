package distribute

import (
	"slices"

	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

// role says what an instruction is for, which is how rewrites find their places.
type role uint8

const (
	computing   role = iota // from the program of one rank
	checking                // reads this rank's own gradient for the finite check
	sending                 // averages a bucket's gradients
	receiving               // finishes that, element by element
	judging                 // makes the verdict from the flags
	averaging               // the running statistics
	measuring               // takes the norms of averaged gradients, block by block
	sharingNorm             // brings all ranks' block norms together
	clipping                // makes the norm, and the scales, from those
	updating                // uses averaged gradients, element by element
	gathering               // brings sharded weights together
	other
)

// node is an instruction of a draft, with what rewrites need to know of it.
type node struct {
	*program.Instr
	role role
	// bucket and param are what it works on, if it is any one in particular.
	bucket *Bucket
	param  *Param
	// completes lists the gradients that it is the last to write.
	completes []*Param
}

// draft is a step in the making.
type draft struct {
	*Layout
	nodes     []node
	carries   map[*program.Collective]*Bucket
	subgraphs map[*program.Instr]int
	// writes lists, for each instruction of the backward pass, the gradients that it writes.
	writes map[*program.Instr][]*Param
	err    error
}

// newDraft copies a program, and moves the operands that name a parameter's own
// buffers to its place in the flat order.
func (l *Layout) newDraft(base program.Program) *draft {
	d := &draft{
		Layout: l, nodes: make([]node, len(base)), carries: map[*program.Collective]*Bucket{},
		subgraphs: map[*program.Instr]int{}, writes: map[*program.Instr][]*Param{},
	}
	owner := make(map[*program.Buffer]*Param, 2*len(l.Params))
	for _, p := range l.Params {
		owner[p.Port.Gradient] = p
		if l.Resident {
			owner[p.Port.Buffer] = p
		}
	}
	for i, old := range base {
		in := *old
		in.In, in.Out = slices.Clone(old.In), slices.Clone(old.Out)
		d.nodes[i].Instr = &in
		for operand := range in.Operands() {
			p := owner[operand.Buffer]
			if p == nil {
				continue
			}
			flat := l.flat.weights
			if operand.Buffer == p.Port.Gradient {
				flat, d.writes[&in] = l.flat.gradients, append(d.writes[&in], p)
			}
			operand.Within = [2]int{0, p.Len()}
			move(operand, flat, p.Offset)
		}
	}
	last := LastWrites(base)
	for _, p := range l.Params {
		if at, written := last[p.Port.Gradient]; written {
			d.nodes[at].completes = append(d.nodes[at].completes, p)
		}
	}
	return d
}

// move points an operand at another buffer, in which its elements lie further on by so many.
func move(operand *program.Operand, to *program.Buffer, by int) {
	operand.Buffer, operand.Offset = to, operand.Offset+by
	operand.Within = [2]int{operand.Within[0] + by, operand.Within[1] + by}
}

func (d *draft) result() Result {
	r := Result{make(program.Program, len(d.nodes)), d.carries, d.subgraphs}
	for i, n := range d.nodes {
		r.Program[i] = n.Instr
	}
	return r
}

// rewrite replaces each node with what a rule returns for it.
func (d *draft) rewrite(rule func(n node) []node) {
	rewritten := make([]node, 0, len(d.nodes))
	for _, n := range d.nodes {
		rewritten = append(rewritten, rule(n)...)
	}
	d.nodes = rewritten
}

// insertBefore puts nodes ahead of the first one in any of the roles, or else at the end.
func (d *draft) insertBefore(nodes []node, roles ...role) {
	at := slices.IndexFunc(d.nodes, func(n node) bool { return slices.Contains(roles, n.role) })
	if at < 0 {
		at = len(d.nodes)
	}
	d.nodes = slices.Insert(d.nodes, at, nodes...)
}

// tag is a node without its instruction: a stamp for making several.
type tag struct {
	role   role
	phase  program.Phase
	label  string
	bucket *Bucket
	param  *Param
}

func (n node) tag() tag { return tag{n.role, n.Phase, n.Label, n.bucket, n.param} }

func (t tag) as(r role) tag {
	t.role = r
	return t
}

func (t tag) in(phase program.Phase) tag {
	t.phase = phase
	return t
}

func (t tag) on(instrs ...*program.Instr) []node {
	nodes := make([]node, len(instrs))
	for i, in := range instrs {
		in.Phase, in.Label = t.phase, t.label
		nodes[i] = node{Instr: in, role: t.role, bucket: t.bucket, param: t.param}
	}
	return nodes
}

// carry returns the start and the wait of a collective that carries a bucket.
func (d *draft) carry(b *Bucket, kind program.CollectiveKind, scope program.Scope, vector program.Operand) (start, wait *program.Instr) {
	collective := &program.Collective{Kind: kind, Scope: scope, Mean: kind != program.AllGather, Name: b.Name}
	d.carries[collective] = b
	return program.Exchange(collective, vector)
}

// scaled multiplies a vector, in place, by a scalar.
func scaled(vector, factor program.Operand) *program.Instr {
	in := program.NewMap()
	return in.Yield(vector, in.Apply(prim.Mul, in.Load(vector), in.Load(factor.Expand(vector.Shape))), program.NoReduce)
}

func scalar(buffer *program.Buffer, i int) program.Operand { return program.Contiguous(buffer, i, 1) }

func whole(buffer *program.Buffer) program.Operand { return program.Contiguous(buffer, 0, buffer.Len) }

// gradientOf returns a segment's place among the flat gradients.
func (l *Layout) gradientOf(s segment) program.Operand {
	return program.Contiguous(l.flat.gradients, s.flat(), s.Len)
}

// of returns a bucket's range of a flat buffer.
func (b *Bucket) of(buffer *program.Buffer) program.Operand {
	return program.Contiguous(buffer, b.Lo, b.Hi-b.Lo)
}

func (p *Param) all() segment { return segment{p, 0, p.Len()} }
