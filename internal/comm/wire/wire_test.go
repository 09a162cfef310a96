package wire

import (
	"bytes"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"runtime"
	"testing"
	"time"

	"github.com/rs/zerolog"
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newKey(t testing.TB, secret, scope string) Key {
	key, err := NewKey(secret, scope)
	must(t, err)
	return key
}

// serve returns the address of a server, and the connections that it admits.
func serve(t *testing.T, key Key) (string, <-chan *Conn) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	admitted := make(chan *Conn, 8)
	t.Cleanup(Serve(listener, key, 1, zerolog.Nop(), func(conn *Conn, _ string) { admitted <- conn }).Close)
	return listener.Addr().String(), admitted
}

func dial(t *testing.T, address string, key Key) (*Conn, error) {
	return Dial(t.Context(), "tcp", address, key, func(net.Conn) (string, error) { return "hello", nil })
}

func TestOnlyTheSameSecretAndScopeConnect(t *testing.T) {
	key := newKey(t, "secret", "job")
	address, admitted := serve(t, key)
	for _, other := range []Key{newKey(t, "another", "job"), newKey(t, "secret", "another job"), newKey(t, "", "job")} {
		if _, err := dial(t, address, other); !errors.Is(err, ErrWrongKey) {
			t.Errorf("another key gave %v", err)
		}
	}
	near, err := dial(t, address, newKey(t, "secret", "job"))
	must(t, err)
	defer near.Close()
	far := <-admitted
	defer far.Close()
	if version := near.tls.ConnectionState().Version; version != tls.VersionTLS13 || len(admitted) > 0 {
		t.Errorf("the version is %#x, and %d more were admitted", version, len(admitted))
	}
}

// The server's name is no secret from whoever watches the network. It must not be enough, for either end.
func TestEachEndChecksTheOthersKey(t *testing.T) {
	key, impostor := newKey(t, "secret", "job"), newKey(t, "guess", "job")
	impostor.config.ServerName, impostor.config.VerifyConnection = key.config.ServerName, nil
	impostor.config.GetCertificate = func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return impostor.config.GetClientCertificate(nil) }
	for _, ends := range [][2]Key{{key, impostor}, {impostor, key}} {
		address, admitted := serve(t, ends[0])
		if _, err := dial(t, address, ends[1]); err == nil || len(admitted) > 0 {
			t.Errorf("the client got %v, and the server admitted %d", err, len(admitted))
		}
	}
}

func TestNoByteIsLostWhenEncryptionStops(t *testing.T) {
	key := newKey(t, "secret", "job")
	address, admitted := serve(t, key)
	near, err := dial(t, address, key)
	must(t, err)
	defer near.Close()
	far := <-admitted
	defer far.Close()
	must(t, Write(near, "sealed"))
	near.StopEncrypting()
	must(t, Write(near, "plain"))
	first, err := Read[string](far, SmallMessage)
	must(t, err)
	far.StopEncrypting()
	if second, err := Read[string](far, SmallMessage); first != "sealed" || second != "plain" {
		t.Errorf("got %q, %q and %v", first, second, err)
	}
}

// scripted is a connection whose other end is a fixed text.
type scripted struct {
	net.Conn
	text io.Reader
}

func (s scripted) Read(p []byte) (int, error)    { return s.text.Read(p) }
func (scripted) Write(p []byte) (int, error)     { return len(p), nil }
func (scripted) SetReadDeadline(time.Time) error { return nil }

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
	key := newKey(f, "token", "")
	var valid bytes.Buffer
	if err := Write(&valid, message{3, "three", []byte{3}}); err != nil {
		f.Fatal(err)
	}
	for _, seed := range [][]byte{valid.Bytes(), {22, 3, 3, 0, 1, 1}, []byte(greeting), []byte("GET / HTTP/1.1\r\n\r\n"), {0xff, 0xff, 0xff, 0xff}, {}} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		_, _, serverErr := answer[message](scripted{text: bytes.NewReader(data)}, key)
		_, clientErr := call(scripted{text: bytes.NewReader(data)}, key, func(net.Conn) (int, error) { return 0, nil })
		if serverErr == nil || clientErr == nil {
			t.Fatal("a fixed text passed the handshake")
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
