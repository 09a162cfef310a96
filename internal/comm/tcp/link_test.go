package tcp

import (
	"bytes"
	"math/rand/v2"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/rs/zerolog"
	"go.uber.org/goleak"

	"github.com/lockstep/lockstep/internal/comm/link"
	"github.com/lockstep/lockstep/internal/comm/wire"
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func connect(t testing.TB, encrypt bool) (near, far *wire.Conn) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	key, err := wire.NewKey("secret", "")
	must(t, err)
	admitted := make(chan *wire.Conn, 1)
	defer wire.Serve(listener, key, 1, zerolog.Nop(), func(conn *wire.Conn, _ int) { admitted <- conn }).Close()
	near, err = wire.Dial(t.Context(), "tcp", listener.Addr().String(), key, func(net.Conn) (int, error) { return 0, nil })
	must(t, err)
	far = <-admitted
	if !encrypt {
		near.StopEncrypting()
		far.StopEncrypting()
	}
	return near, far
}

// Every kind of link must deliver what Send has counted, wake a sleeper, and then report the hang-up.
func TestLinks(t *testing.T) {
	for _, name := range []string{"native", "native and encrypted", "pumped", "pumped and encrypted"} {
		open := func(scatter, gather *wire.Conn, size int, wake func()) (link.Link, error) {
			if strings.HasPrefix(name, "pumped") {
				return NewPumpedLink(scatter, gather, size, wake), nil
			}
			return NewLink(scatter, gather, size, time.Hour, wake)
		}
		t.Run(name, func(t *testing.T) {
			defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
			poller, err := link.NewPoller()
			must(t, err)
			defer poller.Close()
			nearScatter, farScatter := connect(t, strings.HasSuffix(name, "encrypted"))
			nearGather, farGather := connect(t, strings.HasSuffix(name, "encrypted"))
			sender, err := open(nearScatter, nearGather, 64<<10, poller.Wake)
			must(t, err)
			receiver, err := open(farScatter, farGather, 64<<10, poller.Wake)
			must(t, err)
			defer receiver.Close()
			out, _ := sender.Streams()
			in, _ := receiver.Streams()

			message, got := make([]byte, 10<<20+3), make([]byte, 10<<20+4)
			_, _ = rand.NewChaCha8([32]byte{}).Read(message)
			for sent, received := 0, 0; ; {
				moved := 0
				if sent < len(message) {
					split := max(sent, link.Align)
					moved, err = out.Send(message[sent:split], message[split:])
					must(t, err)
					if sent += moved; sent == len(message) {
						must(t, sender.Close())
					}
				}
				n, err := in.Read(got[received:max(len(message), received+1)])
				if received += n; err != nil {
					if !bytes.Equal(got[:received], message) {
						t.Fatalf("after %d bytes: %v", received, err)
					}
					return
				}
				if moved+n == 0 {
					if sent < len(message) {
						sender.Watch(poller)
					}
					receiver.Watch(poller)
					poller.Within(time.Minute)
					poller.Wait()
				}
			}
		})
	}
}
