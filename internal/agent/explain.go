package agent

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/policy"
	"github.com/cleatnet/cleat/internal/policy/enforce"
)

var errNoPolicy = errors.New("cleatd does not enforce NetworkPolicy here, so every connection is allowed; --network-policy turns it on")

// ends returns an end for each address that a user's word stands for. The caller holds the lock.
func (e *enforcer) ends(word string) (ends []agentapi.End, _ error) {
	if addr, err := netip.ParseAddr(word); err == nil {
		return []agentapi.End{e.cluster.End(addr.Unmap().WithZone(""))}, nil
	}
	namespace, name, qualified := strings.Cut(strings.ToLower(word), "/")
	if !qualified {
		namespace, name = "default", namespace
	}
	pod := e.cluster.Pod(namespace, name)
	if pod == nil {
		return nil, fmt.Errorf("the cluster has no pod %.80q in namespace %.80q; give NAMESPACE/POD or an address", name, namespace)
	}
	for _, addr := range e.cluster.AddressesOf(pod) {
		ends = append(ends, agentapi.End{Address: addr, Pod: pod.String()})
	}
	if len(ends) == 0 {
		return nil, fmt.Errorf("pod %s has no address, as it has not started or has finished", pod)
	}
	return ends, nil
}

func (e *enforcer) explain(question agentapi.Question) (all []agentapi.Explanation, _ error) {
	if e == nil {
		return nil, errNoPolicy
	}
	own, ownErr := ownAddresses()
	e.mu.Lock()
	defer e.mu.Unlock()
	// The answer must be the kernel's too.
	if err := errors.Join(ownErr, e.sync()); err != nil {
		return nil, fmt.Errorf("NetworkPolicy is not in force: %w", err)
	}
	clients, clientErr := e.ends(question.From)
	servers, err := e.ends(question.To)
	if err := errors.Join(clientErr, err); err != nil {
		return nil, err
	}
	for _, from := range clients {
		for _, to := range servers {
			if from.Address.Is4() == to.Address.Is4() {
				explanation := e.cluster.Explain(agentapi.Flow{From: from, To: to, Protocol: question.Protocol, Port: question.Port}, e.settings, own)
				explanation.Contact = e.contact()
				all = append(all, explanation)
			}
		}
	}
	if len(all) == 0 {
		return nil, fmt.Errorf("%s and %s have no address family in common", clients[0], servers[0])
	}
	return all, nil
}

// dropLog is the latest denied packets.
type dropLog struct {
	mu    sync.Mutex
	drops []agentapi.Drop
}

const keptDrops = 1000

// noteDrop names the pods at once, since their addresses may soon be others'.
func (e *enforcer) noteDrop(packet enforce.DeniedPacket) {
	flow, reason := packet.Flow, packet.Reason
	drop := agentapi.Drop{Time: time.Now().UTC(), Flow: flow, Reason: reason, Audit: e.policyAudit}
	var sender string
	if reason == policy.Forged {
		sender = packet.Link()
	}
	e.mu.Lock()
	drop.To = e.cluster.End(flow.To.Address)
	if reason == policy.Forged {
		// The holder of a forged source has had no part in it.
		drop.From.Pod = e.cluster.Sender(sender)
	} else {
		drop.From, drop.Isolating = e.cluster.End(flow.From.Address), e.cluster.Isolating(flow, policy.Direction(reason))
	}
	e.mu.Unlock()

	log := &e.drops
	log.mu.Lock()
	defer log.mu.Unlock()
	// Going by the clock, they also rise from one agent to the next.
	if drop.Serial = drop.Time.UnixMicro(); len(log.drops) > 0 {
		drop.Serial = max(drop.Serial, log.drops[len(log.drops)-1].Serial+1)
	}
	log.drops = append(log.drops[max(0, len(log.drops)+1-keptDrops):], drop)
}

func (l *dropLog) after(serial int64) []agentapi.Drop {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.DeleteFunc(append([]agentapi.Drop{}, l.drops...), func(drop agentapi.Drop) bool { return drop.Serial <= serial })
}

func (e *enforcer) listDrops(ctx context.Context, request agentapi.DropsRequest) ([]agentapi.Drop, error) {
	if e == nil {
		return nil, errNoPolicy
	}
	for {
		if drops := e.drops.after(request.After); len(drops) > 0 || !request.Wait || ctx.Err() != nil {
			return drops, nil
		}
		time.Sleep(100 * time.Millisecond)
	}
}
