package rendezvous

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
)

// The part of PyTorch's TCPStore protocol that is needed to pass one address.
// It has been the same since PyTorch 2.2.
// Integers are in the host's byte order; a blob is a 64-bit length and bytes.
const (
	storeValidate = 0
	storeSet      = 1
	storeGet      = 3
	storeCheck    = 5

	storeMagic   = 0x3C85F7CE
	longestValue = 1024
)

type store struct {
	conn   net.Conn
	unbind func() bool
}

// dialStore connects for as long as ctx lasts.
func dialStore(ctx context.Context, address string) (*store, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
	s := &store{conn, context.AfterFunc(ctx, func() { _ = conn.Close() })}
	if _, err := conn.Write(binary.NativeEndian.AppendUint32([]byte{storeValidate}, storeMagic)); err != nil {
		s.close()
		return nil, err
	}
	return s, nil
}

func (s *store) close() {
	s.unbind()
	_ = s.conn.Close()
}

func appendBlob(b []byte, blob string) []byte {
	return append(binary.NativeEndian.AppendUint64(b, uint64(len(blob))), blob...)
}

func (s *store) ask(request []byte, replySize int) ([]byte, error) {
	if _, err := s.conn.Write(request); err != nil {
		return nil, err
	}
	reply := make([]byte, replySize)
	_, err := io.ReadFull(s.conn, reply)
	return reply, err
}

func (s *store) set(key, value string) error {
	if _, err := s.conn.Write(appendBlob(appendBlob([]byte{storeSet}, key), value)); err != nil {
		return err
	}
	_, err := s.get(key) // a set has no reply of its own
	return err
}

func (s *store) get(key string) (string, error) {
	absent, err := s.ask(appendBlob(binary.NativeEndian.AppendUint64([]byte{storeCheck}, 1), key), 1)
	if err != nil {
		return "", err
	}
	if absent[0] != 0 {
		return "", errors.New("it has not put its address in torchrun's store")
	}
	length, err := s.ask(appendBlob([]byte{storeGet}, key), 8)
	if err != nil {
		return "", err
	}
	size := binary.NativeEndian.Uint64(length)
	if size > longestValue {
		return "", fmt.Errorf("torchrun's store holds %d bytes in place of an address", size)
	}
	value := make([]byte, size)
	_, err = io.ReadFull(s.conn, value)
	return string(value), err
}
