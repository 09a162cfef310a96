package trainer

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep/lockstep/allreduce"
	"github.com/lockstep/lockstep/ddp"
	"github.com/lockstep/lockstep/ddp/checkpoint"
	"github.com/lockstep/lockstep/internal/app/models"
)

const progressInterval = 100 * time.Millisecond

// InterruptedError says that a rank's context ended, and all stopped at one step.
type InterruptedError struct{ Step int }

func (e *InterruptedError) Error() string { return fmt.Sprint("interrupted at step ", e.Step) }

// Train runs to the last step. If ctx ends on any rank, all save and return
// an *InterruptedError.
func (r *Run) Train(ctx context.Context, observer Observer) (*Result, error) {
	history := &r.record.History
	result := &Result{Start: Start{
		Recipe: r.record.Recipe, Params: models.Count(r.model.Params), Frozen: models.Count(r.model.Frozen),
		TrainSamples: r.task.train.Len(), TestSamples: r.task.test.Len(),
		World: r.group.WorldSize(), Transport: r.group.Transport(), Step: history.Steps, LastStep: r.totalSteps, Plan: r.machine.Plan(),
		Uses: r.task.uses, Baseline: r.task.baseline, BaselineName: r.task.baselineName,
	}}
	if stop := r.settings.StopAt; stop > 0 {
		result.LastStep = max(history.Steps, min(stop, r.totalSteps))
	}
	observer.Started(result.Start)
	began := time.Now()
	l := &loop{Run: r, observer: observer, start: result.Start, began: began, shown: began}
	if err := l.run(ctx); err != nil {
		if _, ok := errors.AsType[*ddp.NonFiniteError](err); ok {
			err = &SharedError{fmt.Sprintf("%v; %s", err, divergenceAdvice)}
		}
		return nil, err
	}
	result.Final, result.Elapsed, result.History = l.latest, time.Since(began), *history
	return result, r.conclude(result)
}

const divergenceAdvice = "lower --lr, or set --clip"

// loop is the state of the training loop that no checkpoint needs.
type loop struct {
	*Run
	observer     Observer
	start        Start
	began, shown time.Time
	samples      int
	recentLoss   float64
	latest       Progress

	// A step's loss and wish to stop are summed over ranks while the next
	// step runs, so that no rank waits for them.
	tally        *allreduce.Work
	tallied      [2]float64
	tallySamples int
	stopping     bool
}

func (l *loop) run(ctx context.Context) error {
	history := &l.record.History
	for step := history.Steps + 1; step <= l.start.LastStep; step++ {
		epoch := l.sampler.Position().Epoch
		loss, err := l.step()
		if err != nil {
			return fmt.Errorf("step %d: %w", step, err)
		}
		if err := l.collect(); err != nil {
			return err
		}
		l.startTally(loss, ctx.Err() != nil)

		endsEpoch := l.sampler.Position().Epoch > epoch
		due := l.settings.SaveEvery > 0 && step%l.settings.SaveEvery == 0
		if endsEpoch || due || l.stopping || step == l.start.LastStep {
			if err := l.pause(endsEpoch); err != nil {
				return err
			}
		} else if time.Since(l.shown) > progressInterval && l.samples > 0 {
			l.show()
		}
		if l.stopping && step < l.start.LastStep {
			return &InterruptedError{step}
		}
	}
	return nil
}

// step makes one update, and returns this rank's part of the samples' total
// loss. Every rank knows how many samples the step has, so weighting the
// targets makes the mean over ranks the exact mean over samples.
func (l *loop) step() (loss Mean, err error) {
	batch, runs, world := l.model.Batch, l.settings.Accumulate, l.group.WorldSize()
	loss.Samples = min(l.perStep(), l.task.train.Len()-l.sampler.Position().Offset)
	weight := float32(batch*world) / float32(loss.Samples)
	samples := l.sampler.Next()
	for run := range runs {
		count := min(batch, len(samples))
		m, err := l.use(l.sizeFor(count))
		if err != nil {
			return loss, err
		}
		fill(m, l.task.train, samples[:count], weight)
		samples = samples[count:]
		if run < runs-1 {
			err = l.machine.Accumulate()
		} else {
			err = l.machine.RunAll()
		}
		if err != nil {
			return loss, err
		}
		loss.Sum += m.LastLoss() * float64(loss.Samples) / float64(world)
		l.machine.Reset()
	}
	return loss, nil
}

// sizeFor returns the batch size at which to run so many samples. A smaller one
// costs a compilation, so a batch that is more than half full is padded, unless
// BatchNorm would count the padding. With no sample, a rank still takes part.
func (r *Run) sizeFor(samples int) int {
	if 2*samples > r.model.Batch && !r.model.BatchNorm {
		return r.model.Batch
	}
	return max(1, samples)
}

// use has the machine run the model at a batch size.
func (r *Run) use(batch int) (m *models.Model, err error) {
	m = r.sizes[batch]
	if m == nil {
		if m, err = r.model.Resized(batch, r.model.Sample); err != nil {
			return nil, err
		}
		if err := r.machine.AddGraph(m.Graph, m.Params, m.Options()...); err != nil {
			return nil, err
		}
		r.sizes[batch] = m
	}
	return m, r.machine.Use(m.Graph)
}

func (l *loop) startTally(loss Mean, stop bool) {
	l.tallied, l.tallySamples = [2]float64{loss.Sum, 0}, loss.Samples
	if stop {
		l.tallied[1] = 1
	}
	l.tally = allreduce.StartAllReduce(context.Background(), l.group, l.tallied[:], allreduce.Sum)
}

// collect enters the step whose tally is under way, if any, in the history.
func (l *loop) collect() error {
	if l.tally == nil {
		return nil
	}
	if err := l.tally.Wait(); err != nil {
		return err
	}
	loss := Mean{l.tallied[0], l.tallySamples}
	if !isFinite(loss.Sum) {
		return &SharedError{fmt.Sprintf("the loss of step %d is %v: %s", l.record.History.Steps+1, loss.Sum, divergenceAdvice)}
	}
	l.record.History.addStep(loss)
	const smoothing = 5
	l.recentLoss += (loss.Value() - l.recentLoss) / float64(min(smoothing, l.record.History.Steps-l.start.Step))
	l.samples += loss.Samples
	l.tally, l.stopping = nil, l.stopping || l.tallied[1] > 0
	return nil
}

func isFinite(x float64) bool { return math.Abs(x) <= math.MaxFloat64 }

// pause brings the history up to date, and saves.
func (l *loop) pause(endsEpoch bool) error {
	if err := l.collect(); err != nil {
		return err
	}
	l.show()
	if endsEpoch {
		score, err := l.evaluate()
		if err != nil {
			return err
		}
		l.observer.EpochEnded(l.record.History.endEpoch(score))
	}
	return l.save()
}

func (l *loop) show() {
	history := &l.record.History
	l.shown = time.Now()
	elapsed := l.shown.Sub(l.began)
	l.latest = Progress{
		Epoch: len(history.Epochs) + 1, Step: history.Steps, Loss: l.recentLoss, Stats: l.machine.Stats(),
		SamplesPerSecond: float64(l.samples) / elapsed.Seconds(),
		Left:             elapsed / time.Duration(history.Steps-l.start.Step) * time.Duration(l.start.LastStep-history.Steps),
	}
	l.observer.Stepped(l.latest)
}

func (r *Run) save() error {
	path := r.settings.CheckpointPath()
	if path == "" {
		return nil
	}
	text, err := json.Marshal(r.record)
	if err != nil {
		return err
	}
	if err := checkpoint.Save(path, r.parts(), map[string]string{recordKey: string(text)}); err != nil {
		return Agree(r.group, err)
	}
	r.lead().Debug().Int("step", r.record.History.Steps).Str("path", path).Msg("saved")
	return nil
}

// conclude fills in what the result says of the final weights.
func (r *Run) conclude(result *Result) error {
	if history := &r.record.History; history.Current.Samples == 0 {
		result.Last = history.Epochs[len(history.Epochs)-1]
	} else {
		score, err := r.evaluate()
		if err != nil {
			return err
		}
		result.Last = history.current(score)
	}
	if err := r.machine.SyncWeights(); err != nil {
		return err
	}
	if err := r.machine.CheckReplicas(); err != nil {
		return err
	}
	result.WeightsSHA256 = hashWeights(r.model.Params)
	if r.task.prompt == nil {
		return nil
	}
	var err error
	result.Sample, err = r.writeSample()
	return err
}

func weightsOf(param *gorgonia.Node) []float32 { return param.Value().(*tensor.Dense).Float32s() }

// hashWeights hashes the parameters in order, as little-endian float32.
func hashWeights(params gorgonia.Nodes) string {
	hash := sha256.New()
	for _, param := range params {
		for piece := range slices.Chunk(weightsOf(param), 1<<12) {
			_ = binary.Write(hash, binary.LittleEndian, piece) // a hash takes any write
		}
	}
	return hex.EncodeToString(hash.Sum(nil))
}
