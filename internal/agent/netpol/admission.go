package netpol

import (
	"context"
	"fmt"
	"log/slog"
	"net/netip"
	"regexp"
	"slices"
	"time"

	"github.com/cleatnet/cleat/internal/agent"
	"github.com/cleatnet/cleat/internal/agent/netpol/enforce"
	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/policy"
)

// admit returns once a recorded veth's rules are in the kernel, and nothing of its addresses' last holder is.
func (e *enforcer) admit(ctx context.Context, text string) error {
	if err := e.await(ctx); err != nil || text == "" {
		return err
	}
	tag, valid := ledger.ParseTag(text)
	if !valid {
		return fmt.Errorf("%.40q is not an attachment's tag", text)
	}
	record, err := e.ledger.Load(tag)
	l, covered := localOf(record, e.node().Networks)
	if !covered {
		return err
	}
	if err := e.identify(ctx, l.Pod); err != nil {
		return err
	}
	stale, err := e.attach(tag, l, record.Veth().Bridge.Name)
	if err == nil && l.Bridged {
		err = enforce.DropQueued(record.Veth().Bridge.Name, l.Addresses)
	}
	if err == nil && stale {
		err = deleteConntrack(l.Addresses)
	}
	return err
}

// staticUID is the kind that a kubelet makes for a pod from one of its files. The API server's have dashes.
var staticUID = regexp.MustCompile(`^[0-9a-f]{32}$`)

// identify has the cluster know a sandbox's pod, namespace and policies as they are at its start. A pod that the
// watches have brought must start with no API server. So must a static pod, which is taken for one that any
// policy of its namespace may select until its mirror has been heard of.
func (e *enforcer) identify(ctx context.Context, sandbox ledger.Pod) error {
	known := func() bool {
		e.mu.Lock()
		defer e.mu.Unlock()
		return e.cluster.Knows(sandbox)
	}
	if sandbox.Namespace == "" {
		return nil
	} else if regardless := known() || staticUID.MatchString(sandbox.UID); regardless {
		ctx, cancel := context.WithTimeout(ctx, agentapi.Timeout/2)
		defer cancel()
		if err := e.feed.CatchUp(ctx, sandbox, regardless); err != nil {
			slog.Info("a pod starts by what is known so far", "pod", sandbox.String(), "error", err)
		}
	} else if err := e.feed.CatchUp(ctx, sandbox, regardless); err != nil {
		return fmt.Errorf("look up pod %s: %w", sandbox, err)
	} else if !known() {
		return fmt.Errorf("the API has no pod %s with the UID %s on this node", sandbox, sandbox.UID)
	}
	return nil
}

// await gives an agent that has just started a moment to load its tables.
func (e *enforcer) await(ctx context.Context) error {
	for deadline := time.Now().Add(2 * time.Second); ; time.Sleep(20 * time.Millisecond) {
		e.mu.Lock()
		var err error
		if e.compiler == nil || e.hostErr != nil {
			err = e.sync()
		}
		e.mu.Unlock()
		if !agent.IsWaiting(err) || ctx.Err() != nil || time.Now().After(deadline) {
			return err
		}
	}
}

// attach reports whether connections of the addresses' last holder may still be tracked.
func (e *enforcer) attach(tag ledger.Tag, l policy.Local, bridge string) (stale bool, _ error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	// What else has changed may forbid a connection. A pod that has yet to start has none.
	if err := e.sync(); err != nil {
		return false, err
	}
	narrowed, loads := e.narrowed, e.loads
	for otherTag, other := range e.cluster.Attached() {
		if otherTag == tag || slices.ContainsFunc(other.Addresses, func(addr netip.Addr) bool { return slices.Contains(l.Addresses, addr) }) {
			// The census may not have seen its end yet, and the clock may have stepped back since its start.
			e.cluster.Detach(otherTag)
			e.markReleased(other.Addresses)
		}
	}
	if holder, mac := e.cluster.MACTaken(l); l.Bridged && holder != "" && !e.mode.Audit {
		return false, fmt.Errorf("the pod on the link %s has the MAC address %s; ask for another", holder, mac)
	}
	if e.cluster.Attach(tag, l); l.Bridged {
		if err := e.prepareBridges([]string{bridge}); err != nil {
			return false, err
		}
	}
	if err := e.sync(); err != nil {
		return false, err
	}
	e.narrowed = narrowed || loads != e.loads
	return e.takeAddresses(l.Addresses), nil
}
