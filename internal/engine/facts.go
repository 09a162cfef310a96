package engine

import "fmt"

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
		c.DeviceConfig.fact())
	facts = append(facts, c.SolverConfig.facts()...)
	for i, kind := range p.Model.Structure() {
		facts = append(facts, fmt.Sprintf("%s as operation %d of its graph", kind, i))
	}
	return facts
}
