package distribute

import (
	"fmt"
	"slices"

	"github.com/lockstep/lockstep/internal/prim"
	"github.com/lockstep/lockstep/internal/program"
)

// Lookups says how a program uses a parameter whose rows it only looks up: the
// length of a row, and how many it takes. Both are 0 for any other parameter.
type Lookups struct{ Width, Count int }

// FindLookups returns the lookups of every buffer that a program writes, of which gradients are of interest.
func FindLookups(base program.Program) map[*program.Buffer]Lookups {
	found := map[*program.Buffer]Lookups{}
	for _, in := range base {
		for _, out := range in.Out {
			old, seen := found[out.Buffer]
			if width := rowWidth(in, out.Buffer.Len); width > 0 && (!seen || old.Width == width) {
				found[out.Buffer] = Lookups{width, old.Count + in.In[1].Count()}
			} else {
				found[out.Buffer] = Lookups{}
			}
		}
	}
	return found
}

// rowWidth returns the length of the rows that an instruction adds to a table of so many elements, or 0.
func rowWidth(in *program.Instr, elements int) int {
	if in.Op != program.ScatterAdd || in.Out[0].Shape[0] != 1 || in.Out[0].Count() != elements {
		return 0
	}
	return in.Out[0].Shape[2]
}

// table is the state of a gradient that is kept by rows: see program.TableStage.
type table struct {
	width int
	// packed is all there for a table that travels by rows. One that is only lazy has just the list.
	packed [program.PackedParts]*program.Buffer
	// counts and lists hold what the ranks tell each other of their rows.
	counts, lists *program.Buffer
	// lookups counts, for a lazy table with a dense gradient, how often each row was looked up.
	lookups *program.Buffer
}

func (l *Layout) newTables() map[*Param]*table {
	tables, world := map[*Param]*table{}, l.Scopes[program.World].Size
	for _, p := range filter(l.Params, func(p *Param) bool { return p.Lazy || p.ByRows() }) {
		state := func(name string, dtype prim.DType, length int) *program.Buffer {
			return &program.Buffer{Name: name + " of " + p.Name, DType: dtype, Len: length, Class: program.State}
		}
		t, rows := &table{width: p.Width}, p.Len()/p.Width
		tables[p] = t
		t.packed[program.PackedRows] = state("rows", prim.Int64, rows)
		if !p.ByRows() {
			t.lookups = state("lookups", l.DType, rows)
			continue
		}
		// There is room for every row, but memory that is never touched is never taken.
		t.packed[program.PackedSums] = state("packed gradient", l.DType, p.Len())
		t.packed[program.PackedPlaces] = state("places", prim.Int32, rows)
		t.packed[program.PackedSizes] = state("sizes", prim.Int64, program.SizeCount)
		t.counts, t.lists = state("counts", prim.Int64, world), state("lists", prim.Int32, world*prim.CeilDiv(rows, 32))
	}
	return tables
}

// Unused returns the bytes of the layout's buffers that a usual step never touches.
func (l *Layout) Unused() (bytes int) {
	for _, b := range l.Tables {
		p := b.Params[0]
		bytes += (p.Len() - l.RowsSent(p)*p.Width) * l.DType.Size()
	}
	return bytes
}

// RowsSent returns how many rows of a table a usual step sends, at most.
func (c *Config) RowsSent(p *Param) int {
	return min(p.Len()/p.Width, p.Lookups*c.Scopes[program.Replicas].Size)
}

func (t *table) stage(stage program.TableStage, in []program.Operand, next ...program.Operand) *program.Instr {
	instr := &program.Instr{Op: program.Table, Stage: stage, Rows: program.RowSpan{Width: t.width}, In: in}
	for _, part := range t.packed {
		instr.Out = append(instr.Out, whole(part))
	}
	instr.Out = append(instr.Out, next...)
	return instr
}

// lookupOf returns the table, among those wanted, whose gradient a computation adds rows to.
func (d *draft) lookupOf(n node, wanted func(*Param) bool) *Param {
	at := slices.IndexFunc(d.writes[n.Instr], wanted)
	if at < 0 {
		return nil
	}
	p := d.writes[n.Instr][at]
	isUnreached := n.Op == program.Map && len(n.In) == 0 && len(n.Out) == 1
	if rowWidth(n.Instr, p.Len()) != p.Width && !isUnreached {
		d.err = fmt.Errorf("the machine's first graph only looks up rows of %q, and this one uses it otherwise; make this graph the first", p.Name)
		return nil
	}
	return p
}

// sendRows sends, checks and clears only those rows of a table's gradient that
// some rank has touched. The ranks tell each other their rows, and all-reduce the
// union, so each element is summed just as in a dense bucket.
//
// With the optimizer in the plan, the backward pass adds to the packed rows. An
// outside solver may have left anything in the dense gradient, so then the rows
// are found by looking there.
func (d *draft) sendRows() {
	send, land := d.exchangeRows()
	d.rewrite(func(n node) []node {
		switch {
		case n.role == computing && d.Optimizer:
			return d.addToRows(n)
		case n.role == sending && n.bucket.Params[0].ByRows():
			return nil
		case n.param == nil || !n.param.ByRows():
			return []node{n}
		}
		t := d.tables[n.param]
		switch {
		case n.role == checking && d.Optimizer:
			return n.tag().on(t.stage(program.TableLargest, nil, scalar(d.Flags, n.Out[0].Offset)))
		case n.role == checking: // exchangeRows checks them, once it has found them
			return nil
		case n.role == measuring:
			return n.tag().on(t.stage(program.TableNorms, nil, n.Out[0]))
		case n.role == updating && n.param.Lazy:
			n.In = []program.Operand{whole(t.packed[program.PackedSums]), n.In[1], whole(t.packed[program.PackedRows])}
			n.Rows = program.RowSpan{Width: t.width, Packed: true}
		case n.Phase == program.Idle && d.Optimizer: // the reset has given it zeros
			return nil
		}
		return []node{n}
	})
	d.insertBefore(send, judging)
	d.insertBefore(land, measuring, updating)
	if !d.Optimizer {
		return
	}
	for _, b := range d.Tables {
		p := b.Params[0]
		d.nodes = append(tag{other, program.Always, p.Name, b, p}.on(d.tables[p].stage(program.TableReset, nil, d.dense(p)...)), d.nodes...)
	}
}

// dense returns a table's dense gradient, if it has one.
func (d *draft) dense(p *Param) []program.Operand {
	if !p.HasGradient() {
		return nil
	}
	return []program.Operand{d.gradientOf(p.all())}
}

func (d *draft) addToRows(n node) []node {
	p := d.lookupOf(n, (*Param).ByRows)
	switch {
	case p == nil:
	case n.Op == program.ScatterAdd:
		add := d.tables[p].stage(program.TableAdd, n.In)
		n.Op, n.Stage, n.Rows, n.Out = add.Op, add.Stage, add.Rows, add.Out
	default:
		return nil
	}
	return []node{n}
}

// exchangeRows returns what sends the rows, and what awaits them. All tables go
// through each of the three rounds together, so that they share the latencies.
func (d *draft) exchangeRows() (send, land []node) {
	world := d.Scopes[program.World]
	var rounds [3][]node
	for _, b := range d.Tables {
		p := b.Params[0]
		t, on := d.tables[p], tag{sending, program.Sync, b.Name, b, p}.on
		if !d.Optimizer {
			send = append(send, on(t.stage(program.TableCollect, d.dense(p)))...)
		}
		if !d.Optimizer && d.CheckFinite {
			send = append(send, on(t.stage(program.TableLargest, nil, scalar(d.Flags, slices.Index(d.Flagged, p))))...)
		}
		if world.Size > 1 {
			counts := &program.Collective{Kind: program.AllGather, Scope: program.World, Name: "count of " + b.Name}
			lists := &program.Collective{
				Kind: program.AllGather, Scope: program.World, Name: "list of " + b.Name, Expected: min(t.lists.Len, world.Size*p.Lookups),
			}
			startCounts, waitCounts := program.Exchange(counts, whole(t.counts))
			startLists, waitLists := program.Exchange(lists, whole(t.lists))
			startSums, waitSums := d.carry(b, program.AllReduce, program.World, whole(t.packed[program.PackedSums]))
			startSums.Collective.Expected = d.RowsSent(p) * p.Width
			startLists.In = []program.Operand{scalar(t.packed[program.PackedSizes], program.SizeLists)}
			startSums.In = []program.Operand{scalar(t.packed[program.PackedSizes], program.SizeSums)}
			list := t.stage(program.TableList, []program.Operand{whole(t.counts)}, whole(t.lists))
			list.Group = world.Rank

			rounds[0] = append(rounds[0], on(t.stage(program.TableCount, nil, scalar(t.counts, world.Rank)), startCounts)...)
			rounds[1] = append(rounds[1], on(waitCounts, list, startLists)...)
			rounds[2] = append(rounds[2], on(waitLists, t.stage(program.TableUnite, []program.Operand{whole(t.counts), whole(t.lists)}), startSums)...)
			land = append(land, on(waitSums)...)
		}
		finish := on(t.stage(program.TableFinish, nil, d.dense(p)...))
		if d.Optimizer { // a run that only accumulates shows this rank's sums in Grad
			finish[0].Phase = program.Always
		}
		land = append(land, finish...)
	}
	return slices.Concat(send, rounds[0], rounds[1], rounds[2]), land
}
