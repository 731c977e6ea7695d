package nettest

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/cleatnet/cleat/internal/base/kernel"
)

// LetGo drops every hold on a container's namespace, as a runtime that crashes does, whatever calls
// are in flight and whether or not its path is left. await waits until the kernel has ended it.
func (h *Host) LetGo(c *Container) (await func()) {
	h.t.Helper()
	_, await = h.watchEnd(c)
	if c.pinned() {
		c.Unpin()
	}
	c.Release()
	return await
}

// watchEnd returns the ID of a container's namespace, and a function that waits until the kernel has ended that.
func (h *Host) watchEnd(c *Container) (id kernel.NamespaceID, await func()) {
	h.t.Helper()
	name, _ := os.Readlink(c.Namespace.Path())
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
	return id, func() {
		h.t.Helper()
		h.Must(func() (err error) {
			if !poll(20*time.Second, func() (ended bool) {
				known, knownErr := id.Known()
				err = knownErr
				return !known || !id.Random() && isPinnedID(id)
			}) {
				holders, _ := h.Try(fmt.Sprintf(`ls -l /proc/*/task/*/ns/net /proc/*/fd/* 2>/dev/null | grep -F '%s' || ip netns list-id`, name))
				return fmt.Errorf("something holds on to the namespace of %s, which has the ID %d:\n%s", c.ID, id, holders)
			}
			return err
		})
	}
}

// isPinnedID reports whether a namespace that has a path has the ID. The kernel gives an ID that it has picked to the
// next namespace that needs one, and a container that is ending has no path. The host needs one for itself when it lists
// the links of a container by ID, and one of them rests on a link of the host's.
func isPinnedID(id kernel.NamespaceID) bool {
	paths, _ := filepath.Glob("/run/netns/*")
	return slices.ContainsFunc(append(paths, "/proc/thread-self/ns/net"), func(path string) bool {
		space, err := kernel.OpenNamespace(path)
		if err != nil {
			return false
		}
		defer space.Close()
		found, _ := space.ID()
		return found == id
	})
}

func (c *Container) pinned() bool {
	return c.Do(func() error { _, err := os.Stat(c.Path); return err }) == nil
}

// Kill destroys an attached container, and waits until the kernel has ended it.
func (h *Host) Kill(c *Container) {
	h.t.Helper()
	h.End(c, c.Destroy)
}

// End runs steps that release an attached container, and waits until the kernel has ended it and cleaned up. The kernel
// stops answering for a namespace's ID at once, but frees the ID and deletes the veths only some time later.
func (h *Host) End(c *Container, steps func()) {
	h.t.Helper()
	id, await := h.watchEnd(c)
	var veths []netlink.Link
	h.Must(func() (err error) {
		veths, err = kernel.Dump(netlink.LinkList)
		veths = slices.DeleteFunc(veths, func(l netlink.Link) bool { return l.Type() != "veth" || l.Attrs().NetNsID != int(id) })
		return err
	})
	steps()
	await()
	exists := func(veth netlink.Link) bool { _, err := netlink.LinkByIndex(veth.Attrs().Index); return err == nil }
	h.Must(func() error {
		if !poll(20*time.Second, func() bool { return !slices.ContainsFunc(veths, exists) }) {
			return fmt.Errorf("the kernel has not deleted the veths of %s", c.ID)
		}
		return nil
	})
}
