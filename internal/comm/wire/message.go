package wire

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
)

// SmallMessage bounds every message but the list of a job's ranks.
const SmallMessage = 64 << 10

// Encode returns message as a length and JSON, for one write to each of several connections.
func Encode[T any](message T) ([]byte, error) {
	body, err := json.Marshal(message)
	return append(binary.LittleEndian.AppendUint32(nil, uint32(len(body))), body...), err
}

// Write sends message in one write.
func Write[T any](w io.Writer, message T) error {
	encoded, err := Encode(message)
	if err != nil {
		return err
	}
	_, err = w.Write(encoded)
	return err
}

// Read receives a message of at most limit bytes, and nothing beyond it.
func Read[T any](r io.Reader, limit int) (message T, err error) {
	var length [4]byte
	if _, err := io.ReadFull(r, length[:]); err != nil {
		return message, err
	}
	return ReadBody[T](r, binary.LittleEndian.Uint32(length[:]), limit)
}

// ReadBody receives a message whose length has been read. Memory grows with the
// bytes that arrive, not with the length that was claimed.
func ReadBody[T any](r io.Reader, length uint32, limit int) (message T, err error) {
	if int64(length) > int64(limit) {
		return message, fmt.Errorf("a message claims %d bytes, and the limit is %d", length, limit)
	}
	body, err := io.ReadAll(io.LimitReader(r, int64(length)))
	if err != nil {
		return message, err
	}
	if len(body) < int(length) {
		return message, io.ErrUnexpectedEOF
	}
	return message, json.Unmarshal(body, &message)
}
