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

// ipamPluginKind is a call to a third-party plugin that holds the addresses, and may have made the interface too.
func ipamPluginKind() kind {
	return kind{
		in:       func(p ledger.Parts) bool { return p.Delegate != nil && !p.Delegate.Chained },
		remove:   func(r *removal, p ledger.Parts) error { return r.delDelegate(*p.Delegate) },
		stage:    addresses,
		remote:   true,
		describe: func(d *description, p ledger.Parts) { d.add("lease", "", "held by the plugin %s", p.Delegate.Type) },
	}
}

// chainedPluginKind is a call to a third-party plugin that follows the one which made the interface.
func chainedPluginKind() kind {
	return kind{
		in: func(p ledger.Parts) bool { return p.Delegate != nil && p.Delegate.Chained },
		remove: func(r *removal, p ledger.Parts) error {
			return r.unlessUninstalled(*p.Delegate, r.delDelegate(*p.Delegate))
		},
		stage:    dependents,
		remote:   true,
		describe: func(d *description, p ledger.Parts) { d.add("call", "", "held by the plugin %s", p.Delegate.Type) },
	}
}

// Delegate runs the ADD of a third-party plugin and returns its output.
func (a *Attachment) Delegate(plugin ledger.Delegate) ([]byte, error) {
	if err := a.note(ledger.Parts{Delegate: &plugin}); err != nil {
		return nil, err
	}
	refused := a.sourceConflict()
	out, err := a.call(plugin, "ADD", delegateAddTimeout)
	if err == nil || errors.Is(err, context.DeadlineExceeded) {
		return out, err
	}
	// A plugin that refuses an ADD may refuse its DEL for ever, so it gets one DEL and is then forgotten. A group's member
	// that fails that DEL in another way may have got further, so it stays recorded.
	if _, delErr := a.call(plugin, "DEL", delegateTimeout); delErr != nil && a.record.Parent != nil &&
		!delegate.SameRefusal(err, delErr) {
		return nil, err
	}
	a.step().Delegate = nil
	return nil, refused(err) // The plugin's range may be full of dead containers.
}

// unlessUninstalled drops the error of a chained plugin whose program is gone. Waiting for the program would hold the
// addresses for good, and its DEL, once they were freed, could remove the rules of their next holder.
func (l *locked) unlessUninstalled(plugin ledger.Delegate, err error) error {
	if !errors.Is(err, delegate.ErrNotFound) {
		return err
	}
	l.Report(ledger.Warned, l.record, fmt.Sprintf("skipped the DEL of %s, which is not in %s; what it made outside the container may remain",
		plugin.Type, plugin.Path))
	return nil
}

func (l *locked) delDelegate(plugin ledger.Delegate) error {
	_, err := l.call(plugin, "DEL", cmp.Or(l.reaper.timeout, delegateTimeout))
	if err = l.unlessForced(plugin.Type, err); err != nil {
		return fmt.Errorf("%w; to give up on that plugin, run: cleat gc --force %s", err, l.record.ContainerID)
	}
	return nil
}

// call runs a third-party plugin. It then loads the record again, since that plugin may have changed it through
// Cleat's host-local.
func (l *locked) call(plugin ledger.Delegate, verb string, timeout time.Duration) (out []byte, err error) {
	call := delegate.Call{Delegate: plugin, Verb: verb, Key: l.record.Key, Timeout: timeout}
	if current := os.Getenv("CNI_PATH"); current != "" && current != call.Path {
		call.Path += string(os.PathListSeparator) + current // The plugins may have moved.
	}
	if ns, certain := l.Enter(l.record); ns != nil {
		if ns.Close(); certain || verb != "DEL" {
			call.Netns = l.record.Sandbox.Path
		}
	}
	var lockErr error
	if l.outside(func() { lockErr = l.lock.Yield(func() { out, err = call.Run() }) }); lockErr != nil {
		return nil, lockErr
	}
	reloaded, loadErr := l.Ledger.Load(l.record.Tag())
	if reloaded != nil {
		*l.record = *reloaded
	}
	return out, errors.Join(err, loadErr)
}
