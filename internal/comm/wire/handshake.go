// Package wire is what ranks say before any data flows: a handshake that
// proves the job's token, and bounded messages.
package wire

import (
	"bytes"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"io"
)

// The handshake has three messages of fixed size:
//
//	server  magic, nonce
//	client  magic, nonce, proof
//	server  proof, or zeros for a refusal
//
// The server speaks first, so a client never writes to a service that is not ours.
const (
	magic     = "LOCKSTP1" // the digit is the version of the whole protocol
	nonceSize = 32
	proofSize = sha256.Size
)

var (
	// ErrStranger means that the other end does not speak this protocol, or this version of it.
	ErrStranger = errors.New("the other end is not this version of Lockstep")
	// ErrWrongKey means that the two ends have different tokens or belong to different jobs.
	ErrWrongKey = errors.New("the other end has another token, or belongs to another job")
)

// Key is what a handshake proves knowledge of.
type Key []byte

// NewKey derives the key of one job, or of one group in it, from the token.
func NewKey(token, scope string) Key {
	mac := hmac.New(sha256.New, []byte(token))
	mac.Write([]byte(magic + scope))
	return mac.Sum(nil)
}

func (k Key) prove(role string, serverNonce, clientNonce []byte) []byte {
	mac := hmac.New(sha256.New, k)
	mac.Write([]byte(role))
	mac.Write(serverNonce)
	mac.Write(clientNonce)
	return mac.Sum(nil)
}

func greeting() (message, nonce []byte) {
	message = append([]byte(magic), make([]byte, nonceSize)...)
	nonce = message[len(magic):]
	_, _ = rand.Read(nonce) // it cannot fail
	return message, nonce
}

func read(r io.Reader, n int) ([]byte, error) {
	b := make([]byte, n)
	_, err := io.ReadFull(r, b)
	return b, err
}

func readGreeting(r io.Reader) (nonce []byte, err error) {
	opening, err := read(r, len(magic))
	if err != nil {
		return nil, err
	}
	if string(opening) != magic {
		return nil, ErrStranger
	}
	return read(r, nonceSize)
}

// Challenge is the server's side of the handshake.
func Challenge(conn io.ReadWriter, key Key) error {
	hello, serverNonce := greeting()
	if _, err := conn.Write(hello); err != nil {
		return err
	}
	clientNonce, err := readGreeting(conn)
	if err != nil {
		return err
	}
	proof, err := read(conn, proofSize)
	if err != nil {
		return err
	}
	if !hmac.Equal(proof, key.prove("client", serverNonce, clientNonce)) {
		_, _ = conn.Write(make([]byte, proofSize))
		return ErrWrongKey
	}
	_, err = conn.Write(key.prove("server", serverNonce, clientNonce))
	return err
}

// Respond is the client's side of the handshake.
func Respond(conn io.ReadWriter, key Key) error {
	serverNonce, err := readGreeting(conn)
	if err != nil {
		return err
	}
	hello, clientNonce := greeting()
	if _, err := conn.Write(bytes.Join([][]byte{hello, key.prove("client", serverNonce, clientNonce)}, nil)); err != nil {
		return err
	}
	proof, err := read(conn, proofSize)
	if err != nil {
		return err
	}
	if !hmac.Equal(proof, key.prove("server", serverNonce, clientNonce)) {
		return ErrWrongKey
	}
	return nil
}
