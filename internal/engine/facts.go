package engine

import (
	"fmt"

	"github.com/lockstep/lockstep/internal/comm/agree"
	"github.com/lockstep/lockstep/internal/front/importer"
)

// modelFacts describes what every rank must have built alike.
func modelFacts(c *Config, p *Planning) []string {
	var facts []string
	for i, leaf := range p.Model.Params {
		fact := fmt.Sprintf("the parameter %q, %v %v", leaf.Name, leaf.Spec.Dtype, leaf.Spec.Shape)
		if param := p.Params[i]; param.Ignored {
			fact += ", ignored"
		} else if param.Divided {
			fact += fmt.Sprint(", divided into ", param.Port.Shape)
		}
		facts = append(facts, fact)
	}
	for _, leaf := range p.Model.Frozen {
		facts = append(facts, fmt.Sprintf("the frozen weight %q, %v %v", leaf.Name, leaf.Spec.Dtype, leaf.Spec.Shape))
	}
	facts = append(append(facts, "no further weight"), c.PlanConfig.facts()...)
	facts = append(facts,
		fmt.Sprintf("the seed %d", c.Seed),
		fmt.Sprintf("the plan with synchronised BatchNorm %t", c.Model.SyncBatchNorm),
		fmt.Sprintf("the machine with tracing %t", c.TracePath != ""),
		c.fact())
	facts = append(facts, c.SolverConfig.facts()...)
	for i, kind := range p.Model.Structure() {
		facts = append(facts, fmt.Sprintf("%s as operation %d of its graph", kind, i))
	}
	return facts
}

// compareFigures checks the constants and bounds of graphs that are wired alike.
// Some may differ as the batch sizes do, so each rank judges its own against rank 0's.
func compareFigures(r *ranks, model *importer.Model) error {
	if r.world.WorldSize() == 1 {
		return nil
	}
	own, failure := model.Figures()
	first, err := agree.Broadcast(r.world, "the model's constants", own, 0)
	if err != nil {
		return err
	}
	if failure == nil && r.world.Rank() > 0 {
		failure = model.CompareFigures(first)
	}
	return r.compare("models", func() []string { return nil }, failure)
}
