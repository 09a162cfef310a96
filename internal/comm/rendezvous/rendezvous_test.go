package rendezvous

import (
	"bufio"
	"encoding/binary"
	"io"
	"net"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/rs/zerolog"

	"github.com/lockstep/lockstep/internal/comm/environ"
	"github.com/lockstep/lockstep/internal/comm/fault"
)

// fakeStore serves the part of PyTorch's store that ranks use. The tests of
// package allreduce also run under the real one, where it is installed.
func fakeStore(t *testing.T) (port int) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = listener.Close() })
	var values sync.Map
	serve := func(conn net.Conn) {
		defer conn.Close()
		in := bufio.NewReader(conn)
		take := func(n uint64) []byte {
			b := make([]byte, n)
			_, _ = io.ReadFull(in, b)
			return b
		}
		blob := func() string { return string(take(binary.NativeEndian.Uint64(take(8)))) }
		if opening := take(5); opening[0] != 0 || binary.NativeEndian.Uint32(opening[1:]) != 0x3C85F7CE {
			return
		}
		for {
			switch opcode, _ := in.ReadByte(); opcode {
			case 1:
				values.Store(blob(), blob())
			case 3:
				value, _ := values.Load(blob())
				_, _ = conn.Write(appendBlob(nil, value.(string)))
			case 5:
				take(8)
				_, present := values.Load(blob())
				_, _ = conn.Write(map[bool][]byte{true: {0}, false: {1}}[present])
			default:
				return
			}
		}
	}
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go serve(conn)
		}
	}()
	return listener.Addr().(*net.TCPAddr).Port
}

func TestRanksMeetThroughTorchsStoreAcrossRestarts(t *testing.T) {
	port := fakeStore(t)
	// Each agent has its own count of restarts.
	for attempt := range 2 {
		memberships := make([]*Membership, 3)
		var ranks sync.WaitGroup
		for rank := range slices.Backward(memberships) {
			ranks.Go(func() {
				var err error
				memberships[rank], err = Join(t.Context(), Config{
					Job:     environ.Job{Rank: rank, World: 3, Addr: "127.0.0.1", Port: port, Meeting: environ.ByTorchStore, Attempt: attempt * (rank + 1)},
					Timeout: time.Minute, Logger: zerolog.Nop(),
					Introduce: func(string) (Member, error) { return Member{Port: 10*attempt + rank}, nil },
				})
				if err != nil {
					t.Error(err)
				}
			})
			time.Sleep(10 * time.Millisecond) // rank 0 comes last
		}
		if ranks.Wait(); t.Failed() {
			return
		}
		for _, membership := range memberships {
			defer membership.Close() // so the first attempt's server is still there to be mistaken for the second's
			for rank, member := range membership.Members {
				if member.Port != 10*attempt+rank || member.Addr != "127.0.0.1" || membership.Group != memberships[0].Group {
					t.Errorf("attempt %d lists rank %d as %+v", attempt, rank, member)
				}
			}
		}
	}
}

func TestListRanks(t *testing.T) {
	if got := fault.ListRanks([]int{1, 4, 5}); got != "ranks 1, 4, 5" {
		t.Error(got)
	}
	if got := fault.ListRanks(make([]int, 1000)); len(got) > 100 || got[len(got)-12:] != "and 984 more" {
		t.Error(got)
	}
}
