package nettest

import (
	"fmt"
	"os"
	"time"

	"github.com/cleatnet/cleat/internal/base/kernel"
)

// LetGo drops every hold on a container's namespace, as a runtime that crashes does, whatever calls
// are in flight and whether or not its path is left. await waits until the kernel has ended it.
func (h *Host) LetGo(c *Container) (await func()) {
	h.t.Helper()
	await = h.watchEnd(c)
	if c.pinned() {
		c.Unpin()
	}
	c.Release()
	return await
}

// watchEnd returns a function that waits until the kernel has ended a container's namespace.
func (h *Host) watchEnd(c *Container) (await func()) {
	h.t.Helper()
	var id kernel.NamespaceID
	h.Must(func() error {
		space, err := kernel.OpenNamespace(c.Namespace.Path())
		if err != nil {
			return err
		}
		defer space.Close()
		// The namespace needs an ID now. An ADD that is still running would assign one too late to ask about.
		id, err = space.EnsureID(func() kernel.NamespaceID { return kernel.NoID.Next() })
		return err
	})
	return func() {
		h.t.Helper()
		h.Must(func() (err error) {
			if !poll(20*time.Second, func() (ended bool) {
				known, knownErr := id.Known()
				err = knownErr
				return !known
			}) {
				return fmt.Errorf("something holds on to the namespace of %s", c.ID)
			}
			return err
		})
	}
}

func (c *Container) pinned() bool {
	return c.Do(func() error { _, err := os.Stat(c.Path); return err }) == nil
}

// Kill destroys an attached container, and waits until the kernel has ended it.
func (h *Host) Kill(c *Container) {
	h.t.Helper()
	h.End(c, c.Destroy)
}

// End runs steps that release an attached container, and waits until the kernel has ended it.
func (h *Host) End(c *Container, steps func()) {
	h.t.Helper()
	await := h.watchEnd(c)
	steps()
	await()
}
