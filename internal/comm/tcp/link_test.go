package tcp

import (
	"bytes"
	"math/rand/v2"
	"net"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/lockstep/lockstep/internal/comm/link"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func connect(t *testing.T) (near, far *net.TCPConn) {
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	must(t, err)
	defer listener.Close()
	near, err = net.DialTCP("tcp", nil, listener.Addr().(*net.TCPAddr))
	must(t, err)
	far, err = listener.AcceptTCP()
	must(t, err)
	return near, far
}

// Both kinds of link must deliver what Send has counted, wake a sleeper, and then report the hang-up.
func TestLinks(t *testing.T) {
	pumped := func(scatter, gather *net.TCPConn, size int, wake func()) (link.Link, error) {
		return NewPumpedLink(scatter, gather, size, wake), nil
	}
	for name, open := range map[string]func(a, b *net.TCPConn, size int, wake func()) (link.Link, error){"native": NewLink, "pumped": pumped} {
		t.Run(name, func(t *testing.T) {
			defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
			poller, err := link.NewPoller()
			must(t, err)
			defer poller.Close()
			nearScatter, farScatter := connect(t)
			nearGather, farGather := connect(t)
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
