//go:build amd64 || arm64

package shm

import (
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/lockstep/lockstep/internal/kernels/pages"
	"github.com/lockstep/lockstep/internal/prim"
)

const readWrite = unix.PROT_READ | unix.PROT_WRITE

// Supported reports whether this process may make shared memory.
func Supported() bool {
	file, err := create(os.Getpagesize())
	return err == nil && file.Close() == nil
}

func create(size int) (*os.File, error) {
	fd, err := unix.MemfdCreate("lockstep", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, fmt.Errorf("make shared memory: %w", err)
	}
	file := os.NewFile(uintptr(fd), "shared memory")
	err = errors.Join(file.Chmod(0o600), file.Truncate(int64(size)))
	if err == nil {
		// A peer that could shrink the file could crash this process.
		_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK|unix.F_SEAL_GROW)
	}
	if err != nil {
		_ = file.Close()
		return nil, fmt.Errorf("make %d bytes of shared memory: %w", size, err)
	}
	return file, nil
}

func mapFile(file *os.File) ([]byte, error) {
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	memory, err := unix.Mmap(int(file.Fd()), 0, int(info.Size()), readWrite, unix.MAP_SHARED)
	if err != nil {
		return nil, fmt.Errorf("map %d bytes of shared memory: %w", info.Size(), err)
	}
	return memory, nil
}

// Unmap frees what SwapBuffers returned, or nothing if that is nil.
func Unmap(memory []byte) { _ = unix.Munmap(memory) }

func sendFile(conn *net.UnixConn, file *os.File) error {
	_, _, err := conn.WriteMsgUnix([]byte{0}, unix.UnixRights(int(file.Fd())), nil)
	return err
}

// receiveMemory maps the file that the peer sends.
func receiveMemory(conn *net.UnixConn) ([]byte, error) {
	control := make([]byte, unix.CmsgSpace(4))
	_, n, _, _, err := conn.ReadMsgUnix(make([]byte, 1), control)
	if err != nil {
		return nil, err
	}
	messages, err := unix.ParseSocketControlMessage(control[:n])
	if err != nil || len(messages) != 1 {
		return nil, errors.New("no shared memory came from the peer; has it exited, or is this process out of descriptors?")
	}
	fds, err := unix.ParseUnixRights(&messages[0])
	if err != nil || len(fds) == 0 {
		return nil, errors.New("the peer sent something other than shared memory")
	}
	file := os.NewFile(uintptr(fds[0]), "shared memory")
	defer file.Close()
	return mapFile(file)
}

// SameUser reports whether the other end of conn runs as this process's user.
func SameUser(conn *net.UnixConn) bool {
	raw, err := conn.SyscallConn()
	if err != nil {
		return false
	}
	same := false
	_ = raw.Control(func(fd uintptr) {
		peer, err := unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED)
		same = err == nil && int(peer.Uid) == os.Geteuid()
	})
	return same
}

// pinned holds each Buffer for as long as its pages are shared, so that the
// collector cannot free them, whatever becomes of its owner.
var pinned sync.Map

// NewBuffer returns a zeroed buffer, and the file by which peers map it. The caller closes the file.
func NewBuffer(size int) (*Buffer, *os.File, error) {
	page := os.Getpagesize()
	size = prim.RoundUp(max(size, 1), page)
	file, err := create(size)
	if err != nil {
		return nil, nil, err
	}
	buffer := &Buffer{pages.Alloc(size)}
	pinned.Store(buffer, nil) // for ever if the mapping fails, which may leave a hole
	if err := mapOver(buffer.memory, int(file.Fd()), unix.MAP_SHARED); err != nil {
		_ = file.Close()
		return nil, nil, fmt.Errorf("map %d bytes of shared memory: %w", size, err)
	}
	return buffer, file, nil
}

// mapOver makes the system call itself, because unix.MmapPtr turns the result
// into a pointer, which -race forbids for an address in the Go heap.
func mapOver(memory []byte, fd, flags int) error {
	_, _, errno := unix.Syscall6(unix.SYS_MMAP, uintptr(unsafe.Pointer(&memory[0])), uintptr(len(memory)),
		readWrite, uintptr(flags|unix.MAP_FIXED), uintptr(fd), 0)
	if errno != 0 {
		return errno
	}
	return nil
}

// SwapBuffers sends this rank's buffer to the peer, and maps the peer's.
func SwapBuffers(conn *net.UnixConn, own *os.File) ([]byte, error) {
	if err := sendFile(conn, own); err != nil {
		return nil, err
	}
	return receiveMemory(conn)
}

// Release makes the buffer private again, with the same contents. It goes piece
// by piece, so that the process never holds two copies.
func (b *Buffer) Release() {
	saved := make([]byte, min(len(b.memory), 1<<20))
	for piece := range slices.Chunk(b.memory, len(saved)) {
		copy(saved, piece)
		if mapOver(piece, -1, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS) != nil {
			return // the rest stays shared, and so must stay pinned
		}
		copy(piece, saved)
	}
	pinned.Delete(b)
}
