package trainer

import (
	"cmp"
	"context"
	"fmt"

	"github.com/lockstep/lockstep/allreduce"
)

// SharedError is a failure that all ranks return together, with their group
// still working, so that one rank is enough to report it.
type SharedError struct{ Message string }

func (e *SharedError) Error() string { return e.Message }

// Agree is collective. If any rank passes an error, all get the lowest such rank's.
func Agree(g *allreduce.Group, own error) error {
	lowest, message := []int{g.WorldSize()}, ""
	if own != nil {
		lowest[0], message = g.Rank(), own.Error()
	}
	if err := allreduce.AllReduce(context.Background(), g, lowest, allreduce.Min); err != nil || lowest[0] == g.WorldSize() {
		return cmp.Or(own, err)
	}
	message, err := broadcastText(g, message, lowest[0])
	if err != nil {
		return err
	}
	if lowest[0] > 0 {
		message = fmt.Sprintf("on rank %d: %s", lowest[0], message)
	}
	return &SharedError{message}
}

func broadcastText(g *allreduce.Group, text string, root int) (string, error) {
	length := []int{len(text)}
	if err := allreduce.Broadcast(context.Background(), g, length, root); err != nil || length[0] == 0 {
		return "", err
	}
	bytes := make([]byte, length[0])
	copy(bytes, text)
	err := allreduce.Broadcast(context.Background(), g, bytes, root)
	return string(bytes), err
}
