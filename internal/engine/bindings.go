package engine

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/lockstep/lockstep/internal/front/importer"
	"github.com/lockstep/lockstep/internal/front/values"
	"github.com/lockstep/lockstep/internal/program"
	"github.com/lockstep/lockstep/internal/run/exec"
	"gorgonia.org/gorgonia"
)

// bindings connects the graph's values to the executor, before and after each run.
type bindings struct {
	executor *exec.Executor
	model    *importer.Model
	inputs   map[*program.Buffer]*input
	outputs  map[*program.Buffer]*output
}

type input struct {
	*importer.Leaf
	memory  []byte // as bound for this run
	staging []byte // a row-major copy of a strided value
	strided bool
	// frozen values seldom change, so a GPU is sent them only when they have.
	frozen bool
	value  gorgonia.Value // as bound for this run
}

type output struct {
	*importer.Result
	value  gorgonia.Value
	memory []byte
	copies []gorgonia.Value // for the targets of Set
}

// ports are the inputs and outputs of one program.
type ports struct {
	inputs, written []*input
	outputs         []*output
}

func newBindings(executor *exec.Executor, model *importer.Model) *bindings {
	b := &bindings{executor: executor, model: model, inputs: map[*program.Buffer]*input{}, outputs: map[*program.Buffer]*output{}}
	for _, result := range model.Results {
		b.outputs[result.Port.Buffer] = &output{Result: result}
	}
	for _, leaf := range model.Frozen {
		b.inputs[leaf.Port.Buffer] = &input{Leaf: leaf, frozen: true}
	}
	return b
}

func (b *bindings) portsOf(externals []exec.External) (p ports) {
	for _, external := range externals {
		buffer := external.Buffer
		if out := b.outputs[buffer]; out != nil {
			if out.value == nil {
				out.value, out.memory = out.Spec.New()
			}
			p.outputs = append(p.outputs, out)
		} else if leaf := b.model.LeafOf(buffer); leaf != nil {
			b.inputs[buffer] = cmp.Or(b.inputs[buffer], &input{Leaf: leaf})
			p.inputs = append(p.inputs, b.inputs[buffer])
			if external.Written {
				p.written = append(p.written, b.inputs[buffer])
			}
		}
	}
	return p
}

// bind reads every input anew, since Let may have given it another value. An
// idle run computes nothing, and needs only what it updates.
func (b *bindings) bind(p ports, idle bool) error {
	inputs := p.inputs
	if idle {
		inputs = p.written
	}
	for _, in := range inputs {
		if err := b.bindInput(in); err != nil {
			return err
		}
	}
	for _, out := range p.outputs {
		if err := b.executor.Point(out.Port.Buffer, out.memory); err != nil {
			return err
		}
	}
	return nil
}

func (b *bindings) bindInput(in *input) error {
	value := in.Value()
	if err := in.Spec.Check(value); err != nil {
		return fmt.Errorf("the input %q %w", in.Name, err)
	}
	memory, whole := values.Memory(value)
	if !whole {
		if in.staging == nil {
			_, in.staging = in.Spec.New()
		}
		memory = in.staging
		values.Read(memory, value)
	}
	if err := in.CheckIndices(memory); err != nil {
		return err
	}
	in.memory, in.strided, in.value = memory, !whole, value
	if in.frozen {
		return b.executor.BindSteady(in.Port.Buffer, memory)
	}
	return b.executor.Bind(in.Port.Buffer, memory)
}

// collect publishes what a run has left in the memory that was bound.
func (b *bindings) collect(p ports, idle bool) error {
	for _, in := range p.written {
		if in.strided {
			values.Write(in.value, in.memory)
		}
	}
	for i := 0; i < len(p.outputs) && !idle; i++ {
		if err := p.outputs[i].publish(); err != nil {
			return err
		}
	}
	return nil
}

func (o *output) publish() error {
	if !o.Node.IsVar() && o.Node.Value() != o.value {
		if err := gorgonia.UnsafeLet(o.Node, o.value); err != nil {
			return err
		}
	}
	// As on the tape, Read fills the value that is already there if it can.
	for _, into := range o.Reads {
		if *into == nil || o.Spec.Check(*into) != nil {
			*into, _ = o.Spec.New()
		}
		values.Write(*into, o.memory)
	}
	for i, target := range o.Sets {
		if len(o.copies) == i {
			value, _ := values.SpecOf(target).New()
			o.copies = append(slices.Clip(o.copies), value)
		}
		values.Write(o.copies[i], o.memory)
		if target.Value() != o.copies[i] {
			if err := gorgonia.Let(target, o.copies[i]); err != nil {
				return err
			}
		}
	}
	return nil
}
