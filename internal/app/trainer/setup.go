package trainer

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"github.com/gofrs/flock"
	"github.com/rs/zerolog"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/ddp/checkpoint"
	"github.com/lockstep/lockstep/ddp/optim"
	"github.com/lockstep/lockstep/internal/app/models"
)

// Run is one rank's part in a training run. Its methods are collective.
type Run struct {
	settings Settings
	group    *allreduce.Group
	log      zerolog.Logger
	task     *task
	model    *models.Model
	// sizes has the model at each batch size that the machine has run.
	sizes     map[int]*models.Model
	sampler   *ddp.Sampler
	machine   *ddp.Machine
	optimizer *optim.Optimizer
	record    record
	// locks are rank 0's claims on the folders that it writes in.
	locks []*flock.Flock
	// totalSteps is the length of the schedule, whatever StopAt says.
	totalSteps int
}

// Prepare reads the data, builds the model, and resumes from the checkpoint
// if there is one. The caller must close the run.
func Prepare(s Settings, group *allreduce.Group, log zerolog.Logger) (*Run, error) {
	r := &Run{settings: s, group: group, log: log}
	if err := r.prepare(); err != nil {
		_ = r.Close() // the first failure matters more
		return nil, err
	}
	return r, nil
}

func (r *Run) prepare() error {
	savedText, err := r.openFolder()
	if err := Agree(r.group, err); err != nil {
		return err
	}
	if savedText, err = broadcastText(r.group, savedText, 0); err != nil {
		return err
	}
	if savedText == "" {
		return r.build(recordVersion, nil)
	}
	saved, err := parseRecord(savedText, r.settings.Checkpoint)
	if err := Agree(r.group, err); err != nil {
		return err
	}
	if err := r.build(saved.Version, saved); err != nil {
		return err
	}
	return r.resume(saved)
}

// build makes all parts of a run, which continues the saved one unless that is nil.
func (r *Run) build(version int, saved *record) error {
	if err := Agree(r.group, r.prepareLocally(version)); err != nil {
		return err
	}
	if err := r.checkRanksAlike(); err != nil {
		return err
	}
	if saved != nil {
		if err := Agree(r.group, r.adopt(saved)); err != nil {
			return err
		}
	}
	if err := Agree(r.group, r.buildMachine()); err != nil || saved != nil || r.task.folder == nil {
		return err
	}
	return r.startFromFolder()
}

// resume loads the checkpoint. If the user has followed the advice for a run
// that diverged, but the saved weights are already ruined, it starts again.
func (r *Run) resume(saved *record) error {
	if _, err := checkpoint.Load(r.settings.Checkpoint, r.parts()); err != nil {
		return Agree(r.group, err)
	}
	then, now := saved.Recipe, r.record.Recipe
	if then.LearningRate == now.LearningRate && then.Clip == now.Clip {
		return nil
	}
	r.lead().Warn().Msgf("the checkpoint was trained with --lr %v and --clip %v, and goes on with %v and %v", then.LearningRate, then.Clip, now.LearningRate, now.Clip)
	if err := r.optimizer.SetLearningRate(now.LearningRate); err != nil {
		return err
	}
	const ruined = 20 // times the loss of knowing nothing
	score, err := r.measure()
	if err != nil || score.TestLoss < ruined*max(1, r.task.baseline.TestLoss) {
		return err
	}
	r.lead().Warn().Msgf("its weights had already diverged, to a held-out loss of %.3g, so the run starts again from step 0", score.TestLoss)
	if err := r.machine.Close(); err != nil {
		return err
	}
	r.machine = nil
	return r.build(saved.Version, nil)
}

// Close frees the machine and the folder, and writes the trace if one was asked for.
func (r *Run) Close() (err error) {
	if r.machine != nil {
		err = r.machine.Close()
	}
	for _, lock := range r.locks {
		err = errors.Join(err, lock.Unlock())
	}
	return err
}

func (r *Run) parts() checkpoint.Run { return checkpoint.Run{Machine: r.machine, Sampler: r.sampler} }

// lead returns a logger that is silent on all ranks but the first.
func (r *Run) lead() *zerolog.Logger {
	log := zerolog.Nop()
	if r.group.Rank() == 0 {
		log = r.log
	}
	return &log
}

// prepareLocally does all that can fail on one rank alone.
func (r *Run) prepareLocally(version int) (err error) {
	s := r.settings
	if r.task, err = loadTask(s, r.group.WorldSize(), version); err != nil {
		return err
	}
	for _, note := range r.task.notes {
		r.lead().Info().Msg(note)
	}
	if r.model, err = models.New(r.task.config); err != nil {
		return err
	}
	r.sizes = map[int]*models.Model{r.model.Batch: r.model}
	s.Recipe = r.task.recipe
	s.Width, s.Depth, s.Batch = r.model.Width, r.model.Depth, r.model.Batch
	r.record = record{
		Version: version, Recipe: s.Recipe, World: r.group.WorldSize(), Digest: r.task.digest,
		Sample: r.model.Sample, Schema: r.task.schema, History: History{Stride: 1},
	}
	if r.sampler, err = ddp.NewSampler(r.task.train.Len(), r.group.Rank(), r.group.WorldSize(), s.Seed, ddp.WithBatchSize(s.Batch*s.Accumulate)); err != nil {
		return err
	}
	return r.checkFolders()
}

// checkRanksAlike catches hosts that were given different files or flags.
func (r *Run) checkRanksAlike() error {
	s := r.settings
	own, err := json.Marshal(struct {
		Recipe
		Data              string
		Saves, Exports    bool
		SaveEvery, StopAt int
	}{r.record.Recipe, r.task.digest, s.Checkpoint != "", s.Export != "", s.SaveEvery, s.StopAt})
	if err != nil {
		return err
	}
	first, err := broadcastText(r.group, string(own), 0)
	if err != nil {
		return err
	}
	if first != string(own) {
		err = fmt.Errorf("its data or flags differ from rank 0's: give all ranks the same\nrank 0: %s\nrank %d: %s", first, r.group.Rank(), own)
	}
	return Agree(r.group, err)
}

// adopt takes over the history of a saved run, if rank 0 finds that this run
// may continue it.
func (r *Run) adopt(saved *record) error {
	folder := r.settings.Checkpoint
	if differences := r.record.differences(saved); differences != "" && r.group.Rank() == 0 {
		return fmt.Errorf("the checkpoint in %s was trained with %s: repeat its settings to resume it, or give another --checkpoint folder", folder, differences)
	}
	r.record.History, r.record.Baseline = saved.History, saved.Baseline
	if saved.Baseline != nil {
		r.task.baseline = *saved.Baseline
	}
	r.lead().Info().Int("step", saved.History.Steps).Str("checkpoint", folder).Msg("resuming")
	if saved.World != r.record.World || saved.Recipe.Epochs != r.record.Recipe.Epochs {
		r.lead().Warn().Msgf("the checkpoint was trained with --epochs %d on %d ranks, so the rest of the learning rate schedule is fitted anew", saved.Recipe.Epochs, saved.World)
	}
	return nil
}

// perStep returns the samples that all ranks together take in a full step.
func (r *Run) perStep() int { return r.model.Batch * r.settings.Accumulate * r.group.WorldSize() }

func (r *Run) buildMachine() (err error) {
	history := &r.record.History
	r.totalSteps = history.Steps
	if epochsLeft := r.record.Recipe.Epochs - len(history.Epochs); epochsLeft > 0 {
		samplesLeft := r.task.train.Len() - history.Current.Samples
		r.totalSteps += (samplesLeft+r.perStep()-1)/r.perStep() + (epochsLeft-1)*r.sampler.Steps()
	}
	if r.optimizer, err = r.record.Recipe.newOptimizer(r.model.Params, r.totalSteps); err != nil {
		return err
	}
	opts := slices.Concat(baseOptions(r.model, r.group, r.log), r.settings.Machine, r.record.Recipe.machineOptions(), []ddp.Option{ddp.WithOptimizer(r.optimizer)})
	if r.settings.Trace != "" {
		opts = append(opts, ddp.WithTrace(r.settings.Trace))
	}
	r.machine, err = ddp.NewMachine(r.model.Graph, r.model.Params, opts...)
	return err
}

func baseOptions(m *models.Model, group *allreduce.Group, log zerolog.Logger) []ddp.Option {
	opts := append(m.Options(), ddp.WithGroup(group), ddp.WithLogger(log), ddp.WithFrozen(m.Frozen...))
	// A real vocabulary's logits are too large to copy out at every step.
	if !m.Pretrained {
		opts = append(opts, ddp.Keep(m.Logits))
	}
	return opts
}
