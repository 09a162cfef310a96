package launch

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"sync"
	"time"
)

const (
	// longestLine is where a line is cut, so that output without line ends cannot fill memory.
	longestLine = 16 << 20
	// drainTimeout ends the reading of a pipe that some process has carried out of the job.
	drainTimeout = 200 * time.Millisecond
)

// relays copy the ranks' output, a whole line at a time.
type relays struct {
	writing sync.Mutex
	pipes   []*os.File
	running sync.WaitGroup
}

// connectOutput sets p's output. The returned function closes this process's copies of the pipes' writing ends.
func (a *attempt) connectOutput(p *process) (closeEnds func(), err error) {
	var ends []*os.File
	closeEnds = func() {
		for _, end := range ends {
			_ = end.Close()
		}
	}
	relay := func(to io.Writer, label string, last *lastWords) io.Writer {
		from, end, pipeErr := os.Pipe()
		if pipeErr != nil {
			err = pipeErr
			return nil
		}
		ends = append(ends, end)
		a.relays.start(from, to, label, last)
		return end
	}
	if a.Capture != nil {
		p.command.Stdout = relay(a.Capture(p.rank), "", nil)
		p.command.Stderr = p.command.Stdout
		return closeEnds, err
	}
	connect := func(to io.Writer, labelled bool, last *lastWords) io.Writer {
		plain := a.PlainRankZero && p.rank == 0
		if file, ok := to.(*os.File); ok && plain {
			return file
		}
		if labelled && !plain {
			return relay(to, fmt.Sprintf("[rank %d] ", p.rank), last)
		}
		return relay(to, "", last)
	}
	p.command.Stdout = connect(a.Stdout, a.LabelStdout, nil)
	p.command.Stderr = connect(a.Stderr, true, p.lastWords)
	return closeEnds, err
}

func (r *relays) start(from *os.File, to io.Writer, label string, last *lastWords) {
	if to == nil {
		to = io.Discard
	}
	r.pipes = append(r.pipes, from)
	r.running.Go(func() {
		defer from.Close()
		lines := bufio.NewScanner(drainer{from})
		lines.Buffer(nil, 2*longestLine)
		lines.Split(splitLines)
		for lines.Scan() {
			line := append([]byte(label), lines.Bytes()...)
			if last != nil {
				last.add(lines.Text())
			}
			if len(lines.Bytes()) < longestLine && !bytes.ContainsAny(line[len(line)-1:], "\r\n") {
				line = append(line, '\n') // or another rank's line would continue this one
			}
			r.writing.Lock()
			_, _ = to.Write(line) // the ranks must not block on output that nobody takes
			r.writing.Unlock()
		}
	})
}

// splitLines keeps line ends. A lone carriage return is one, for the sake of progress bars.
func splitLines(data []byte, atEOF bool) (advance int, line []byte, err error) {
	end := bytes.IndexAny(data, "\r\n") + 1
	switch {
	case end > 0 && bytes.HasPrefix(data[end-1:], []byte("\r\n")):
		end++
	case end == 0 && (atEOF || len(data) >= longestLine):
		end = len(data)
	}
	if end == 0 {
		return 0, nil, nil
	}
	return end, data[:end], nil
}

// drainer reads a pipe. Once its deadline has passed, it takes what is there
// and waits for no more. A plain read would fail without looking, and so lose
// the ranks' last output whenever a busy machine kept the reader waiting.
type drainer struct{ pipe *os.File }

func (d drainer) Read(p []byte) (int, error) {
	n, err := d.pipe.Read(p)
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return readWithoutWaiting(d.pipe, p)
	}
	return n, err
}

// finish returns when all that the ranks wrote has been copied.
func (r *relays) finish() {
	for _, pipe := range r.pipes {
		_ = pipe.SetReadDeadline(time.Now().Add(drainTimeout))
	}
	r.running.Wait()
}

// lastWords keeps the end of a rank's standard error, or the opening line of a Go crash.
type lastWords struct {
	lines   []string
	crashed bool
}

func (w *lastWords) add(line string) {
	const mostLines, mostBytes = 3, 1000
	line = strings.TrimSpace(strings.ToValidUTF8(line[:min(len(line), mostBytes)], ""))
	switch {
	case w.crashed || line == "":
	case strings.HasPrefix(line, "panic: ") || strings.HasPrefix(line, "fatal error: "):
		w.lines, w.crashed = []string{line}, true
	default:
		w.lines = append(w.lines[max(len(w.lines)+1-mostLines, 0):], line)
	}
}
