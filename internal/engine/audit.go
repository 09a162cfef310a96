package engine

import (
	"github.com/rs/zerolog"

	"github.com/lockstep/lockstep/internal/comm"
	"github.com/lockstep/lockstep/internal/comm/agree"
	"github.com/lockstep/lockstep/internal/engine/dealing"
	"github.com/lockstep/lockstep/internal/program"
)

// auditPeriod keeps the delay before an error under 100 steps.
const auditPeriod = 96

// The columns of the audit's table.
const (
	auditFailed = iota
	auditReplica
	auditFeed
	auditNews
	auditColumns
)

// audit compares the ranks now and then, with one collective of a few numbers.
// Only if those are at odds does it exchange what it takes to name the cause.
type audit struct {
	world    *comm.Comm
	partners int
	logger   zerolog.Logger
	replicas *replicas
	inputs   *inputs
	samplers *dealing.Watch
	table    *agree.Table

	steps int // that have begun
	// failed makes every step fail until the cause is mended.
	failed bool
}

func newAudit(world *comm.Comm, c *Config, r *replicas, in *inputs) *audit {
	return &audit{
		world: world, partners: c.Partners, logger: c.Logger, replicas: r, inputs: in,
		samplers: dealing.NewWatch(world.Rank()/c.Partners, world.WorldSize()/c.Partners), table: agree.NewTable(world, "the periodic check", auditColumns),
	}
}

// isDue reports whether the coming step begins with an audit. The earliest
// catches weights that one rank loaded alone.
func (a *audit) isDue() bool {
	coming := a.steps + 1
	return a.failed || coming == 2 || coming%auditPeriod == watchedRuns
}

// step comes before each synchronising run, on all ranks.
func (a *audit) step(args *program.Step) error {
	if a.world.WorldSize() > 1 {
		a.replicas.noteRule(args)
		if a.isDue() {
			err := a.compare(a.steps+1 >= watchedRuns)
			a.failed = err != nil
			if a.failed {
				return err
			}
		}
	}
	a.steps++
	if a.steps == watchedRuns {
		a.warnOfSameBatches()
	}
	return nil
}

// compare checks the replicas and the partners' batches, and with judgeInputs looks for unlisted weights.
func (a *audit) compare(judgeInputs bool) error {
	digest, failure := a.replicas.digest()
	err := a.table.Exchange(flag(failure != nil), float64(digest), float64(a.inputs.history()), flag(a.inputs.news))
	if err != nil {
		return midstream(err)
	}
	var differ, news bool
	oddPartner := -1
	for rank := range a.world.WorldSize() {
		row := a.table.Row(rank)
		differ = differ || row[auditFailed] != 0 || row[auditReplica] != a.table.Row(0)[auditReplica]
		news = news || judgeInputs && row[auditNews] != 0
		if oddPartner < 0 && row[auditFeed] != a.table.Row(rank - rank%a.partners)[auditFeed] {
			oddPartner = rank
		}
	}
	if differ {
		return a.replicas.compare(failure)
	}
	if err := a.samplers.Check(a.world); err != nil {
		return err
	}
	if oddPartner < 0 && !news {
		return nil
	}
	s, err := a.inputs.survey(a.world)
	if err != nil {
		return midstream(err)
	}
	if oddPartner >= 0 {
		return s.checkPartners(oddPartner-oddPartner%a.partners, oddPartner)
	}
	err = s.checkWeights()
	a.inputs.news = err != nil
	return err
}

func (a *audit) warnOfSameBatches() {
	if a.world.Rank() != 0 || a.world.WorldSize() == a.partners || len(a.inputs.all) == 0 {
		return
	}
	for rank := range a.world.WorldSize() {
		if a.table.Row(rank)[auditFeed] != a.table.Row(0)[auditFeed] {
			return
		}
	}
	a.logger.Warn().Msgf("all ranks were fed the same batches in the first %d steps, so they do the work of one; "+
		"give each its own data, with ddp.Sampler or by Machine.Rank", watchedRuns)
}

func flag(set bool) float64 {
	if set {
		return 1
	}
	return 0
}

// CheckReplicas compares the ranks' weights and optimizer settings now.
func (m *Machine) CheckReplicas() error { return m.do(m.checkReplicasNow) }

// checkReplicasNow is collective.
func (m *Machine) checkReplicasNow() error {
	if m.WorldSize() == 1 {
		return nil
	}
	if m.resident != nil {
		if err := m.resident.take(false); err != nil {
			return midstream(err)
		}
	}
	if m.progress.accumulated == 0 {
		m.statistics.keep()
	}
	if err := m.audit.compare(false); err != nil {
		return err
	}
	// The digests cover the settings of past steps, not those of the next.
	return m.audit.replicas.compare(nil)
}

// resumed follows a load, which has given every rank the same state.
func (m *Machine) resumed() error {
	m.audit.replicas.rules = 0
	m.audit.inputs.forget()
	if m.resident != nil {
		m.resident.forgetEdits()
	}
	return m.gradients.clear()
}
