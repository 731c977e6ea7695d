package netpol

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"net/netip"
	"regexp"
	"slices"
	"sync"
	"time"

	"github.com/cleatnet/cleat/internal/agent"
	"github.com/cleatnet/cleat/internal/agent/netpol/enforce"
	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/policy"
)

// admit returns once the rules of a recorded veth are in the kernel, and nothing is left there of its addresses' last holder.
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
	// A pod that the watches know starts whatever the server says, and that seldom differs. So its rules are loaded while the
	// server answers, and are corrected afterwards. Its link is down until then.
	known, identified := e.identify(ctx, l.Pod)
	if !known {
		if err := identified(); err != nil {
			return err
		}
	}
	stale, err := e.attach(tag, l, record.Veth().Bridge.Name)
	if err = cmp.Or(err, identified()); err == nil {
		err = e.syncRules(ctx)
	}
	if err == nil && l.Bridged {
		err = enforce.DropQueued(record.Veth().Bridge.Name, l.Addresses)
	}
	if err == nil && stale {
		err = deleteConntrack(l.Addresses)
	}
	return err
}

// staticUID matches the UID that a kubelet gives a static pod. The API server's UIDs have dashes.
var staticUID = regexp.MustCompile(`^[0-9a-f]{32}$`)

// identify starts to read a sandbox's pod, namespace and policies from the API server, since the watches may be behind. known
// says that the watches have the pod already. wait must be called, and may be called again.
//
// A known pod must be able to start while the API server is away, and so must a static pod.
// Until a static pod's mirror pod is known, every policy of its namespace is taken to select it.
func (e *enforcer) identify(ctx context.Context, sandbox ledger.Pod) (known bool, wait func() error) {
	if sandbox.Namespace == "" {
		return true, func() error { return nil }
	}
	known = e.knows(sandbox)
	regardless, cancel := known || staticUID.MatchString(sandbox.UID), func() {}
	if regardless {
		ctx, cancel = context.WithTimeout(ctx, agentapi.Timeout/2)
	}
	take := e.feed.CatchUp(ctx, sandbox, regardless)
	return known, sync.OnceValue(func() error {
		defer cancel()
		switch err := take(); {
		case err != nil && regardless:
			slog.Info("a pod starts by what is known so far", "pod", sandbox.String(), "error", err)
		case err != nil:
			return fmt.Errorf("look up pod %s: %w", sandbox, err)
		case !regardless && !e.knows(sandbox):
			return fmt.Errorf("the API has no pod %s with the UID %s on this node", sandbox, sandbox.UID)
		}
		return nil
	})
}

func (e *enforcer) knows(sandbox ledger.Pod) bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.cluster.Knows(sandbox)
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

// attach loads a new pod's rules. stale says that conntrack may still have entries of the addresses' last holder.
func (e *enforcer) attach(tag ledger.Tag, l policy.Local, bridge string) (stale bool, _ error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	// Other pending changes are loaded first, because only they can forbid an open connection. A pod that has yet to start has none.
	if err := e.sync(); err != nil {
		return false, err
	}
	narrowed, loads := e.narrowed, e.loads
	for otherTag, other := range e.cluster.Attached() {
		shared := slices.ContainsFunc(other.Addresses, func(addr netip.Addr) bool { return slices.Contains(l.Addresses, addr) })
		if otherTag == tag || shared {
			// The job policy-pods may not have seen the old holder end. Start times cannot decide, since the clock may have stepped back.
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
