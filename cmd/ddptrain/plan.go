package main

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"
	"gorgonia.org/gorgonia"

	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/internal/app/benchmark"
	"github.com/lockstep/lockstep/internal/app/models"
	"github.com/lockstep/lockstep/internal/app/report"
	"github.com/lockstep/lockstep/split"
)

type planFlags struct {
	model    modelFlags
	machine  machineFlags
	cluster  ddp.Cluster
	svg, dot string
	json     bool
}

func (a *app) planCommand() *cobra.Command {
	p := &planFlags{cluster: ddp.Cluster{BitsPerSecond: 10e9}}
	command := &cobra.Command{
		Use: "plan", Short: "Predict a training step on a cluster, without starting it", Args: cobra.NoArgs,
		Long: `Plan a training step with Adam for a cluster of ranks like this process, and
predict how much of its communication stays hidden. No ranks are started.`,
		Example: `  ddptrain plan --model gpt --world 64 --link 10gbit --latency 20us
  ddptrain plan --model mlp --link 1gbit --threads 1 --svg plan.svg --dot plan.dot`,
		PreRunE: func(*cobra.Command, []string) error {
			if p.cluster.Latency < 0 || p.cluster.Latency > time.Minute {
				return errors.New("--latency must be from 0 to 1m")
			}
			return cmp.Or(p.model.checkForNoise(), p.machine.check())
		},
		RunE: a.work(func() error { return a.plan(p) }),
	}
	f := flagsOf(command)
	p.model.define(f, false)
	f.count(&p.cluster.World, "world", 2, 1, 4096, "ranks in the cluster")
	f.count(&p.cluster.RanksPerHost, "ranks-per-host", 1, 1, 4096, "ranks that share a host and its link")
	f.Var(&value[float64]{&p.cluster.BitsPerSecond, "RATE", "10gbit", parseRate}, "link", "what each host can send in a second")
	f.DurationVar(&p.cluster.Latency, "latency", 20*time.Microsecond, "`TIME` that a message takes to arrive")
	p.machine.define(f)
	f.path(&p.svg, "svg", "FILE", "draw the compute and communication lanes")
	f.path(&p.dot, "dot", "FILE", "write the graph and its cuts, for Graphviz")
	f.BoolVar(&p.json, "json", false, "print the plan as one line of JSON")
	return command
}

// parseRate reads a rate in bits as tc writes it.
func parseRate(text string) (float64, error) {
	if parts := regexp.MustCompile(`^(.+?) ?([kmgt])bit(/s)?$`).FindStringSubmatch(strings.ToLower(text)); parts != nil {
		number, err := strconv.ParseFloat(parts[1], 64)
		if rate := number * math.Pow(1000, float64(1+strings.Index("kmgt", parts[2]))); err == nil && rate >= 1e3 && rate <= 1e15 {
			return rate, nil
		}
	}
	return 0, errors.New("use a rate from 1kbit to 1000tbit, such as 100mbit or 10gbit")
}

func (a *app) plan(p *planFlags) error {
	if err := checkWritable(p.svg, p.dot); err != nil {
		return err
	}
	config, err := p.model.config()
	if err != nil {
		return err
	}
	m, err := models.New(config)
	if err != nil {
		return err
	}
	adam, err := benchmark.Optimizer(m)
	if err != nil {
		return err
	}
	opts := append(p.machine.steadyOptions(), ddp.WithLoss(m.Loss), ddp.WithOptimizer(adam), ddp.WithLogger(a.log))
	plan, err := ddp.Simulate(m.Graph, m.Params, p.cluster, opts...)
	if err != nil {
		return err
	}
	title := fmt.Sprintf("%s on %d ranks at %s", m.Name, plan.World, humanize.SI(p.cluster.BitsPerSecond, "bit/s"))
	if p.cluster.RanksPerHost > 1 {
		title += fmt.Sprintf(" for each host of %d", min(p.cluster.RanksPerHost, plan.World))
	}
	if err := p.draw(plan, title); err != nil {
		return err
	}
	if p.json {
		return printJSON(summarize(m, plan))
	}
	_, err = fmt.Printf("%s, with a latency of %v:\n\n%s\n", title, p.cluster.Latency, strings.TrimRight(plan.String(), "\n"))
	return err
}

func (p *planFlags) draw(plan *ddp.Plan, title string) error {
	if p.svg != "" {
		title = fmt.Sprintf("%s: a predicted step of %.1f ms, with %.1f ms of communication exposed", title, benchmark.Milliseconds(plan.Step), benchmark.Milliseconds(plan.Exposed))
		svg, err := report.Timeline(title, plan.Timeline)
		if err != nil {
			return err
		}
		if err := writeFile(p.svg, svg); err != nil {
			return err
		}
	}
	if p.dot == "" {
		return nil
	}
	var dot bytes.Buffer
	if err := plan.WriteDOT(&dot); err != nil {
		return err
	}
	return writeFile(p.dot, dot.Bytes())
}

type planSummary struct {
	Model           string             `json:"model"`
	Params          int                `json:"params"`
	World           int                `json:"world"`
	Hosts           int                `json:"hosts"`
	PredictedStepMS float64            `json:"predicted_step_ms"`
	ComputeMS       float64            `json:"compute_ms"`
	ExposedMS       float64            `json:"exposed_ms"`
	PeakMemoryBytes int64              `json:"peak_memory_bytes"`
	Subgraphs       []subgraphSummary  `json:"subgraphs"`
	Buckets         []bucketSummary    `json:"buckets"`
	Costliest       []operationSummary `json:"costliest"`
	Fallbacks       []operationSummary `json:"fallbacks"`
}

type subgraphSummary struct {
	Operations int      `json:"operations"`
	Bytes      int64    `json:"bytes"`
	Params     []string `json:"params"`
}

type bucketSummary struct {
	Kind      string   `json:"kind"`
	Subgraph  int      `json:"subgraph"`
	Bytes     int64    `json:"bytes"`
	ByRows    bool     `json:"by_rows,omitempty"`
	HiddenMS  float64  `json:"hidden_ms"`
	ExposedMS float64  `json:"exposed_ms"`
	Limit     string   `json:"limit"`
	Params    []string `json:"params"`
}

type operationSummary struct {
	Name  string  `json:"name"`
	Count int     `json:"count"`
	MS    float64 `json:"ms"`
}

// each never returns nil, which JSON would give as null.
func each[From, To any](list []From, convert func(From) To) []To {
	converted := make([]To, len(list))
	for i, item := range list {
		converted[i] = convert(item)
	}
	return converted
}

func summarize(m *models.Model, plan *ddp.Plan) planSummary {
	ms := benchmark.Milliseconds
	operation := func(o ddp.Operation) operationSummary { return operationSummary{o.Name, o.Count, ms(o.Time)} }
	return planSummary{
		Model: m.Name, Params: m.ParamCount(), World: plan.World, Hosts: plan.Hosts,
		PredictedStepMS: ms(plan.Step), ComputeMS: ms(plan.Compute), ExposedMS: ms(plan.Exposed), PeakMemoryBytes: plan.PeakMemory,
		Subgraphs: each(plan.Subgraphs, func(s split.Subgraph) subgraphSummary {
			return subgraphSummary{len(s.Nodes), s.Bytes, each(s.Params, (*gorgonia.Node).Name)}
		}),
		Buckets: each(plan.Buckets, func(b ddp.Bucket) bucketSummary {
			return bucketSummary{b.Kind, b.Subgraph, b.Bytes, b.ByRows, ms(b.Hidden), ms(b.Exposed), b.Limit, b.Params}
		}),
		Costliest: each(plan.Costliest, operation), Fallbacks: each(plan.Fallbacks, operation),
	}
}
