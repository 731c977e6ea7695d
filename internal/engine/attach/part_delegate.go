package attach

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/cleatnet/cleat/internal/engine/delegate"
	"github.com/cleatnet/cleat/internal/ledger"
)

// A third-party IPAM may wait for a DHCP server or an API server.
const delegateAddTimeout, delegateTimeout = 4 * time.Minute, 45 * time.Second

// Delegate runs the ADD of a third-party plugin and returns its output.
func (a *Attachment) Delegate(plugin ledger.Delegate) ([]byte, error) {
	if err := a.note(func(parts *ledger.Parts) { parts.Delegate = &plugin }); err != nil {
		return nil, err
	}
	refused := a.sourceConflict()
	out, err := a.call(plugin, "ADD", delegateAddTimeout)
	if err == nil || errors.Is(err, context.DeadlineExceeded) {
		return out, err
	}
	// What it refuses to add it may refuse to delete for ever, so it is asked once. That is not
	// enough for a pod's network that fails in another way, and so may have got further.
	if _, delErr := a.call(plugin, "DEL", delegateTimeout); delErr != nil && a.record.Parent != nil && !delegate.SameRefusal(err, delErr) {
		return nil, err
	}
	a.step().Delegate = nil
	return nil, refused(err) // Its range may be full of the dead.
}

// unlessUninstalled gives up on a chained plugin whose program is gone. Waiting for it would hold the
// addresses for good, and a DEL after they were freed could remove the rules of their next holder.
func (h *locked) unlessUninstalled(plugin ledger.Delegate, err error) error {
	if !errors.Is(err, delegate.ErrNotFound) {
		return err
	}
	h.Report(ledger.Warned, h.record, fmt.Sprintf("skipped the DEL of %s, which is not in %s; what it made outside the container may remain", plugin.Type, plugin.Path))
	return nil
}

func (h *locked) delDelegate(plugin ledger.Delegate) error {
	_, err := h.call(plugin, "DEL", cmp.Or(h.reapOptions.timeout, delegateTimeout))
	if err = h.unlessForced(plugin.Type, err); err != nil {
		return fmt.Errorf("%w; to give up on that plugin, run: cleat gc --force %s", err, h.record.ContainerID)
	}
	return nil
}

// call runs a third-party plugin, which may change the record through Cleat's host-local.
func (h *locked) call(plugin ledger.Delegate, verb string, timeout time.Duration) (out []byte, err error) {
	call := delegate.Call{Delegate: plugin, Verb: verb, Key: h.record.Key, Timeout: timeout}
	if current := os.Getenv("CNI_PATH"); current != "" && current != call.Path {
		call.Path += string(os.PathListSeparator) + current // The plugins may have moved.
	}
	if ns, certain := h.Enter(h.record); ns != nil {
		if ns.Close(); certain || verb != "DEL" {
			call.Netns = h.record.Sandbox.Path
		}
	}
	var lockErr error
	if h.outside(func() { lockErr = h.lock.Yield(func() { out, err = call.Run() }) }); lockErr != nil {
		return nil, lockErr
	}
	reloaded, loadErr := h.Ledger.Load(h.record.Tag())
	if reloaded != nil {
		*h.record = *reloaded
	}
	return out, errors.Join(err, loadErr)
}
