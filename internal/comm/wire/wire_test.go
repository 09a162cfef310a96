package wire

import (
	"bytes"
	"errors"
	"io"
	"net"
	"runtime"
	"testing"
)

// scripted is one end of a connection whose other end is a fixed text.
type scripted struct {
	io.Reader
	io.Writer
}

// shake runs a handshake, and returns both outcomes and all that the client sent.
func shake(serverKey, clientKey Key) (sent []byte, serverErr, clientErr error) {
	server, client := net.Pipe()
	defer client.Close()
	var record bytes.Buffer
	done := make(chan error)
	go func() {
		defer server.Close()
		done <- Challenge(server, serverKey)
	}()
	clientErr = Respond(scripted{client, io.MultiWriter(&record, client)}, clientKey)
	return record.Bytes(), <-done, clientErr
}

func TestHandshake(t *testing.T) {
	const token = "a token that must stay secret"
	key := NewKey(token, "job")
	sent, serverErr, clientErr := shake(key, key)
	if serverErr != nil || clientErr != nil {
		t.Fatal(serverErr, clientErr)
	}
	if bytes.Contains(sent, []byte(token)) || bytes.Contains(sent, key) {
		t.Error("the client sent its secret")
	}
	if err := Challenge(scripted{bytes.NewReader(sent), io.Discard}, key); !errors.Is(err, ErrWrongKey) {
		t.Errorf("a repeated response gave %v", err)
	}
	// A server that does not know the key cannot pass by echoing a client.
	if err := Respond(scripted{bytes.NewReader(sent), io.Discard}, key); !errors.Is(err, ErrWrongKey) {
		t.Errorf("an echo gave %v", err)
	}
	for _, other := range []Key{NewKey("another token", "job"), NewKey(token, "another job"), NewKey("", "job")} {
		if _, serverErr, clientErr := shake(key, other); !errors.Is(serverErr, ErrWrongKey) || !errors.Is(clientErr, ErrWrongKey) {
			t.Errorf("another key gave %v and %v", serverErr, clientErr)
		}
	}
}

func TestClaimedLengthAllocatesNothing(t *testing.T) {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	_, overLimit := Read[string](bytes.NewReader([]byte{0xff, 0xff, 0xff, 0xff, '"'}), SmallMessage)
	_, cutShort := Read[string](bytes.NewReader([]byte{0, 0, 0, 0x20, '"'}), 1<<30)
	runtime.ReadMemStats(&after)
	if overLimit == nil || !errors.Is(cutShort, io.ErrUnexpectedEOF) || after.TotalAlloc-before.TotalAlloc > 1<<20 {
		t.Errorf("got %v and %v, with %d bytes allocated", overLimit, cutShort, after.TotalAlloc-before.TotalAlloc)
	}
}

// FuzzDecoder feeds arbitrary bytes to everything that reads from a connection.
func FuzzDecoder(f *testing.F) {
	type message struct {
		Rank  int
		Name  string
		Cores []byte
	}
	key := NewKey("token", "")
	var valid bytes.Buffer
	if err := Write(&valid, message{3, "three", []byte{3}}); err != nil {
		f.Fatal(err)
	}
	response, _, _ := shake(key, key)
	for _, seed := range [][]byte{valid.Bytes(), response, []byte(magic), []byte("GET / HTTP/1.1\r\n\r\n"), {0xff, 0xff, 0xff, 0xff}, {}} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		if Challenge(scripted{bytes.NewReader(data), io.Discard}, key) == nil || Respond(scripted{bytes.NewReader(data), io.Discard}, key) == nil {
			t.Fatal("bytes that never saw the nonce passed the handshake")
		}
		first, err := Read[message](bytes.NewReader(data), SmallMessage)
		if err != nil {
			return
		}
		var again bytes.Buffer
		if err := Write(&again, first); err != nil {
			t.Fatal(err)
		}
		second, err := Read[message](&again, 8*SmallMessage)
		if err != nil || second.Rank != first.Rank || second.Name != first.Name || !bytes.Equal(second.Cores, first.Cores) || again.Len() != 0 {
			t.Fatalf("%+v came back as %+v, %v", first, second, err)
		}
	})
}
