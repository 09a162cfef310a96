package ddp

import (
	"fmt"

	"github.com/lockstep/lockstep/internal/comm/agree"
	"github.com/lockstep/lockstep/internal/program"
)

// compare fails on all ranks if one has failed, or if their facts differ.
func (m *Machine) compare(what string, facts func() []string, failure error) error {
	if m.WorldSize() == 1 {
		return failure
	}
	var own []string
	if failure == nil {
		own = facts()
	}
	difference, err := agree.Compare(m.world, "the comparison of "+what, own, failure)
	if difference != nil {
		return fmt.Errorf("the ranks' %s differ: %v; every rank must build the same graph and give the same options", what, difference)
	}
	return err
}

func (m *Machine) modelFacts() []string {
	var facts []string
	model := m.planner.Model
	for i, leaf := range model.Params {
		fact := fmt.Sprintf("the parameter %q, %v %v", leaf.Name, leaf.Spec.Dtype, leaf.Spec.Shape)
		if param := m.planner.Params[i]; param.Ignored {
			fact += ", ignored"
		} else if param.Divided {
			fact += fmt.Sprint(", divided into ", param.Port.Shape)
		}
		facts = append(facts, fact)
	}
	for _, leaf := range model.Frozen {
		facts = append(facts, fmt.Sprintf("the frozen weight %q, %v %v", leaf.Name, leaf.Spec.Dtype, leaf.Spec.Shape))
	}
	facts = append(append(facts, "no further weight"), m.config.facts()...)
	for i, kind := range model.Structure() {
		facts = append(facts, fmt.Sprintf("%s as operation %d of its graph", kind, i))
	}
	return facts
}

func (m *Machine) planFacts() []string {
	var facts []string
	for _, in := range m.first.step.Program {
		if in.Op == program.Start {
			fact := fmt.Sprintf("an %v of %d elements", in.Collective.Kind, in.Out[0].Count())
			if bucket := m.first.step.Carries[in.Collective]; bucket != nil {
				fact += fmt.Sprintf(" for %q", paramNames(bucket))
			}
			if in.Collective.Scope != program.Partners { // replicas' batches may differ in size
				facts = append(facts, fact)
			}
		}
	}
	return facts
}

// facts lists the settings that ranks must share.
func (c *config) facts() []string {
	plan := c.plan
	facts := []string{
		fmt.Sprintf("the bucket plan with caps %d and %d, groups %q and overlap %t", plan.Caps.Cap, plan.Caps.FirstCap, plan.Prefixes, !plan.Serial),
		fmt.Sprintf("the plan with sharding %d, tensor parallelism %d and gather limit %d", plan.Sharding, c.partners, plan.Schedule.GatherLimit),
		fmt.Sprintf("the plan with gradients sent as %v, PowerSGD rank %d and warm-up %d", plan.Wire, plan.LowRank, c.warmup),
		fmt.Sprintf("the plan with clipping at %v and the finite check %t", plan.ClipNorm, plan.CheckFinite),
		fmt.Sprintf("the plan with uneven data %t and synchronised BatchNorm %t", plan.Uneven, c.model.SyncBatchNorm),
		fmt.Sprintf("the device %s and tracing %t", c.device, c.tracePath != ""),
	}
	if c.optimizer != nil {
		return append(facts, fmt.Sprintf("the optimizer %+v", c.optimizer.Rule()))
	}
	return append(facts, "no optimizer in the plan")
}
