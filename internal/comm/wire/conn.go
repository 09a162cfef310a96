// Package wire makes authenticated connections between the processes of a job,
// and passes bounded messages over them.
package wire

import (
	"crypto/tls"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
)

var (
	// ErrStranger means that the other end does not speak this protocol, or this version of it.
	ErrStranger = errors.New("the other end is not this version of Lockstep")
	// ErrWrongKey means that the two ends have different secrets or belong to different jobs.
	ErrWrongKey = errors.New("the other end has another secret, or belongs to another job")
	// ErrAltered means that what arrived is not what the other end sent.
	ErrAltered = errors.New("the data was altered on the way")
)

// Conn is an authenticated connection. One over TCP is encrypted until StopEncrypting.
type Conn struct {
	net.Conn // the socket
	tls      *tls.Conn
	records  *records
}

// Encrypted reports whether Read and Write go through TLS.
func (c *Conn) Encrypted() bool { return c.tls != nil }

// StopEncrypting makes what follows plain. Both ends call it at the same point of the stream.
func (c *Conn) StopEncrypting() { c.tls, c.records = nil, nil }

// Redirect makes TLS read and write its records through transport, in place of
// the socket. An error of transport's that is temporary leaves c usable.
func (c *Conn) Redirect(transport io.ReadWriter) { c.records.redirected = transport }

func (c *Conn) Read(p []byte) (int, error) {
	if c.tls == nil {
		return c.Conn.Read(p)
	}
	n, err := c.tls.Read(p)
	if err != nil && c.records.err == nil {
		err = fmt.Errorf("%w (%w)", ErrAltered, err)
	}
	return n, err
}

func (c *Conn) Write(p []byte) (int, error) {
	if c.tls == nil {
		return c.Conn.Write(p)
	}
	return c.tls.Write(p)
}

// RecordHeader is the size of what opens a TLS record.
const RecordHeader = 5

// RecordSize returns the size of the TLS record that opens with header, which it includes.
func RecordSize(header []byte) int { return RecordHeader + int(binary.BigEndian.Uint16(header[3:])) }

// records is what TLS takes for the socket. No read passes the end of a record,
// so TLS holds nothing back when the stream changes hands.
type records struct {
	net.Conn
	redirected io.ReadWriter // if set, it replaces the socket for good, and is read as it is
	header     [RecordHeader]byte
	at         int   // in the current record
	err        error // of the last read
}

func (r *records) Read(p []byte) (n int, err error) {
	if r.redirected != nil {
		n, r.err = r.redirected.Read(p)
		return n, r.err
	}
	if r.at < RecordHeader {
		n, r.err = r.Conn.Read(p[:min(len(p), RecordHeader-r.at)])
		copy(r.header[r.at:], p[:n])
	} else {
		n, r.err = r.Conn.Read(p[:min(len(p), RecordSize(r.header[:])-r.at)])
	}
	r.at += n
	if r.at == RecordSize(r.header[:]) {
		r.at = 0
	}
	return n, r.err
}

func (r *records) Write(p []byte) (int, error) {
	if r.redirected != nil {
		return r.redirected.Write(p)
	}
	return r.Conn.Write(p)
}
