package trainer

import (
	"encoding/json"
	"fmt"
	"slices"

	"github.com/rs/zerolog"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/ddp/checkpoint"
	"github.com/lockstep/lockstep/internal/app/models"
)

// Run is one rank's part in a training run. Its methods are collective.
type Run struct {
	settings Settings
	group    *allreduce.Group
	log      zerolog.Logger
	task     *task
	model    *models.Model
	sampler  *ddp.Sampler
	machine  *ddp.Machine
	record   record
	// totalSteps is the length of the schedule, whatever StopAt says.
	totalSteps int
}

// Prepare reads the data, builds the model, and resumes from the checkpoint
// if there is one. The caller must close the run.
func Prepare(s Settings, group *allreduce.Group, log zerolog.Logger) (*Run, error) {
	r := &Run{settings: s, group: group, log: log}
	savedText, err := r.prepareLocally()
	if err := Agree(group, err); err != nil {
		return nil, err
	}
	if err := r.checkRanksAlike(); err != nil {
		return nil, err
	}
	if savedText, err = broadcastText(group, savedText, 0); err != nil {
		return nil, err
	}
	if savedText != "" {
		if err := Agree(group, r.adopt(savedText)); err != nil {
			return nil, err
		}
	}
	if err := Agree(group, r.buildMachine()); err != nil {
		return nil, err
	}
	if savedText != "" {
		if _, err := checkpoint.Load(s.Checkpoint, r.parts()); err != nil {
			_ = r.Close() // the failure to load matters more
			return nil, Agree(group, err)
		}
	}
	return r, nil
}

// Close frees the machine, and writes the trace if one was asked for.
func (r *Run) Close() error { return r.machine.Close() }

func (r *Run) parts() checkpoint.Run { return checkpoint.Run{Machine: r.machine, Sampler: r.sampler} }

// lead returns a logger that is silent on all ranks but the first.
func (r *Run) lead() *zerolog.Logger {
	log := zerolog.Nop()
	if r.group.Rank() == 0 {
		log = r.log
	}
	return &log
}

// prepareLocally does all that can fail on one rank alone. On rank 0 it returns
// the checkpoint's record, if there is one.
func (r *Run) prepareLocally() (savedText string, err error) {
	s := r.settings
	if r.task, err = loadTask(s); err != nil {
		return "", err
	}
	for _, note := range r.task.notes {
		r.lead().Info().Msg(note)
	}
	if r.model, err = models.New(r.task.config); err != nil {
		return "", err
	}
	s.Width, s.Depth, s.Batch = r.model.Width, r.model.Depth, r.model.Batch
	r.record = record{recordVersion, s.Recipe, r.group.WorldSize(), r.task.digest, r.model.Sample, r.task.schema, History{Stride: 1}}
	r.sampler, err = ddp.NewSampler(r.task.train.Len(), r.group.Rank(), r.group.WorldSize(), s.Seed, ddp.WithBatchSize(s.Batch*s.Accumulate))
	if err != nil || s.Checkpoint == "" || r.group.Rank() > 0 {
		return "", err
	}
	return openFolder(s.Checkpoint)
}

// checkRanksAlike catches hosts that were given different files or flags.
func (r *Run) checkRanksAlike() error {
	s := r.settings
	own, err := json.Marshal(struct {
		Recipe
		Data              string
		Saves             bool
		SaveEvery, StopAt int
	}{r.record.Recipe, r.task.digest, s.Checkpoint != "", s.SaveEvery, s.StopAt})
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

// adopt takes over the history of a saved run, if this run may continue it.
func (r *Run) adopt(savedText string) error {
	folder := r.settings.Checkpoint
	saved, err := parseRecord(savedText, folder)
	if err != nil {
		return err
	}
	if differences := r.record.differences(saved); differences != "" {
		return fmt.Errorf("the checkpoint in %s was trained with %s: repeat its settings to resume it, or give another --checkpoint folder", folder, differences)
	}
	r.record.History = saved.History
	r.lead().Info().Int("step", saved.History.Steps).Str("checkpoint", folder).Msg("resuming")
	if saved.World != r.record.World || saved.Recipe.Epochs != r.record.Recipe.Epochs {
		r.lead().Warn().Msgf("the checkpoint was trained with --epochs %d on %d ranks, so the rest of the learning rate schedule is fitted anew", saved.Recipe.Epochs, saved.World)
	}
	return nil
}

// perStep returns the samples that all ranks together take in a full step.
func (r *Run) perStep() int { return r.model.Batch * r.settings.Accumulate * r.group.WorldSize() }

func (r *Run) buildMachine() error {
	history := &r.record.History
	r.totalSteps = history.Steps
	if epochsLeft := r.settings.Epochs - len(history.Epochs); epochsLeft > 0 {
		samplesLeft := r.task.train.Len() - history.Current.Samples
		r.totalSteps += (samplesLeft+r.perStep()-1)/r.perStep() + (epochsLeft-1)*r.sampler.Steps()
	}
	optimizer, err := r.record.Recipe.newOptimizer(r.totalSteps)
	if err != nil {
		return err
	}
	opts := slices.Concat(baseOptions(r.model, r.group, r.log), r.settings.Machine, r.record.Recipe.machineOptions(), []ddp.Option{ddp.WithOptimizer(optimizer)})
	if r.settings.Trace != "" {
		opts = append(opts, ddp.WithTrace(r.settings.Trace))
	}
	r.machine, err = ddp.NewMachine(r.model.Graph, r.model.Params, opts...)
	return err
}

func baseOptions(m *models.Model, group *allreduce.Group, log zerolog.Logger) []ddp.Option {
	return []ddp.Option{ddp.WithGroup(group), ddp.WithLogger(log), ddp.WithLoss(m.Loss), ddp.Keep(m.Logits)}
}
