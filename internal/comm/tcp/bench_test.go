package tcp

import (
	"testing"
	"time"

	"github.com/lockstep/lockstep/internal/comm/link"
	"github.com/lockstep/lockstep/internal/comm/wire"
)

// BenchmarkLink gives the processor's time for one thread to send and receive over loopback.
func BenchmarkLink(b *testing.B) {
	for name, encrypt := range map[string]bool{"plain": false, "encrypted": true} {
		b.Run(name, func(b *testing.B) {
			nearScatter, farScatter := connect(b, encrypt)
			nearGather, farGather := connect(b, encrypt)
			var streams []link.Stream
			for _, ends := range [][2]*wire.Conn{{nearScatter, nearGather}, {farScatter, farGather}} {
				l, err := NewLink(ends[0], ends[1], 512<<10, time.Hour, func() {})
				must(b, err)
				defer l.Close()
				stream, _ := l.Streams()
				streams = append(streams, stream)
			}
			message, got := make([]byte, 8<<20), make([]byte, 8<<20)
			b.SetBytes(int64(len(message)))
			b.ReportAllocs()
			for b.Loop() {
				for sent, received := 0, 0; received < len(got); {
					if sent < len(message) {
						n, err := streams[0].Send(nil, message[sent:])
						must(b, err)
						sent += n
					}
					n, err := streams[1].Read(got[received:])
					must(b, err)
					received += n
				}
			}
		})
	}
}
