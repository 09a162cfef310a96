package comm_test

import (
	"bytes"
	"errors"
	"io"
	"net"
	"os"
	"sync/atomic"
	"testing"
	"time"

	"github.com/lockstep/lockstep/internal/comm"
	"github.com/lockstep/lockstep/internal/comm/environ"
	"github.com/lockstep/lockstep/internal/comm/fault"
	"github.com/lockstep/lockstep/internal/comm/wire"
)

// relay returns a function that puts a relay on loopback in front of an address.
// forward copies what the dialling rank sends.
func relay(t *testing.T, forward func(to io.Writer, from io.Reader)) func(string) string {
	return func(address string) string {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		if err != nil {
			t.Error(err)
			return address
		}
		t.Cleanup(func() { _ = listener.Close() })
		go func() {
			near, err := listener.Accept()
			if err != nil {
				return
			}
			defer near.Close()
			far, err := net.Dial("tcp", address)
			if err != nil {
				return
			}
			go func() {
				defer far.Close()
				forward(far, near)
			}()
			_, _ = io.Copy(near, far)
		}()
		return listener.Addr().String()
	}
}

// eachRecord shows every TLS record to alter before it is passed on.
func eachRecord(alter func(record []byte)) func(io.Writer, io.Reader) {
	return func(to io.Writer, from io.Reader) {
		for {
			record := make([]byte, wire.RecordHeader)
			if _, err := io.ReadFull(from, record); err != nil {
				return
			}
			record = append(record, make([]byte, wire.RecordSize(record)-wire.RecordHeader)...)
			if _, err := io.ReadFull(from, record[wire.RecordHeader:]); err != nil {
				return
			}
			alter(record)
			_, _ = to.Write(record)
		}
	}
}

func TestAlteredByteEndsTheJob(t *testing.T) {
	const overhead = wire.RecordHeader + 17
	for name, c := range map[string]struct {
		elements, recordSize, at int
		words                    string
	}{
		"in the data":    {1 << 20, 1<<14 + overhead, 5000, "bad record MAC"},
		"in a header":    {0, 64 + overhead, 20, "bad record MAC"},
		"in a heartbeat": {-1, 4 + overhead, 6, "bad record MAC"},
		"in a length":    {50, 400 + overhead, 3, "lacked its end"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			onHosts(t, []int{2, 2}, func(t *testing.T, world *comm.Comm) {
				var armed atomic.Bool
				group := rejoin(t, func(config *comm.Config) {
					config.PeerTimeout = 4 * time.Second
					config.Via = relay(t, eachRecord(func(record []byte) {
						if len(record) == c.recordSize && armed.Swap(false) {
							record[c.at] ^= 0x10
						}
					}))
				})
				rendezvousByFile(t, world, "joined")
				armed.Store(world.Rank() == 2)
				if c.elements >= 0 {
					if group.Do(t.Context(), sumOf(filled(c.elements, 1))) == nil {
						_ = group.Do(t.Context(), sumOf(nil)) // this rank's own part may not have passed the relay
					}
				}
				<-group.Done()
				expectFault(t, group.Err(), 2, fault.ErrCorrupted, c.words)
			})
		})
	}
}

// watcher notes whether some bytes pass.
type watcher struct {
	marker []byte
	seen   *atomic.Bool
}

func (w watcher) Write(p []byte) (int, error) {
	if bytes.Contains(p, w.marker) {
		w.seen.Store(true)
	}
	return len(p), nil
}

func TestOnlyTrafficBetweenHostsIsEncrypted(t *testing.T) {
	for name, c := range map[string]struct {
		layout          []int
		plain, readable bool
	}{
		"two hosts": {[]int{1, 1}, false, false}, "turned off": {[]int{1, 1}, true, true}, "one host": {[]int{2}, false, true},
	} {
		t.Run(name, func(t *testing.T) {
			onHosts(t, c.layout, func(t *testing.T, _ *comm.Comm) {
				w := watcher{[]byte("the weights"), new(atomic.Bool)}
				group := rejoin(t, func(config *comm.Config) {
					config.Backend, config.Plain = comm.TCP, c.plain
					config.Via = relay(t, func(to io.Writer, from io.Reader) { _, _ = io.Copy(io.MultiWriter(w, to), from) })
				})
				must(t, group.Do(t.Context(), &comm.Request{Kind: comm.Broadcast, Elem: comm.Uint8, Root: 1, Data: bytes.Repeat(w.marker, 100)}))
				must(t, group.Do(t.Context(), sumOf(nil)))
				if group.Rank() == 1 && w.seen.Load() != c.readable {
					t.Errorf("the relay could read the data: %v", w.seen.Load())
				}
				rendezvousByFile(t, group, "done") // the relay goes with its process
			})
		})
	}
}

func TestSlowConnectionCountsAgainstTheJoinTimeout(t *testing.T) {
	for name, delay := range map[string]time.Duration{"slow": 2 * time.Second, "too slow": time.Hour} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			onHosts(t, []int{1, 1}, func(t *testing.T, world *comm.Comm) {
				config := testConfig(t, os.Getenv)
				config.Host, config.PeerTimeout = environ.PretendedHost(os.Getenv, config.Rank), 1500*time.Millisecond
				if delay == time.Hour {
					config.JoinTimeout = 3 * time.Second
				}
				config.Via = relay(t, func(to io.Writer, from io.Reader) {
					time.Sleep(delay)
					_, _ = io.Copy(to, from)
				})
				group, err := comm.Join(t.Context(), config)
				rendezvousByFile(t, world, "done")
				var failure *fault.Error
				switch {
				case delay < time.Hour:
					must(t, err)
					must(t, group.Close())
				case errors.As(err, &failure):
					expectFault(t, err, failure.Rank, fault.ErrJoinTimeout, "raise DDP_JOIN_TIMEOUT")
				default:
					t.Errorf("a relay that passes nothing gave %v", err)
				}
			})
		})
	}
}
