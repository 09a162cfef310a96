package link

// Inbox holds received bytes in one piece until they are consumed.
type Inbox struct {
	size     int
	buf      []byte
	from, to int
}

// NewInbox returns an inbox that takes size bytes of memory on first use.
func NewInbox(size int) Inbox { return Inbox{size: size} }

// Len returns the number of bytes held.
func (b *Inbox) Len() int { return b.to - b.from }

// Peek returns the oldest bytes, at most want.
func (b *Inbox) Peek(want int) []byte { return b.buf[b.from:min(b.to, b.from+want)] }

// Discard drops the n oldest bytes.
func (b *Inbox) Discard(n int) { b.from += n }

// Room returns all the free space, for a reader to fill and then call Grow.
// It moves the bytes held, so call it when they are few.
func (b *Inbox) Room() []byte {
	if b.buf == nil {
		b.buf = make([]byte, b.size)
	}
	if b.from > 0 {
		b.from, b.to = 0, copy(b.buf, b.buf[b.from:b.to])
	}
	return b.buf[b.to:]
}

// Grow records that the first n bytes of Room were filled.
func (b *Inbox) Grow(n int) { b.to += n }
