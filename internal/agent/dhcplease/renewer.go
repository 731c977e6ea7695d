package dhcplease

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/cleatnet/cleat/internal/agent"
	"github.com/cleatnet/cleat/internal/agent/dhcplease/client"
	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/host/dhcp"
	"github.com/cleatnet/cleat/internal/ledger"
)

// rescan is the longest that the renewer takes to notice what another process has done to the leases.
const rescan = 30 * time.Second

// renewer gets and renews DHCP leases, in the agent or as `dhcp daemon`. It has a goroutine for each lease.
// Between exchanges it holds no socket or namespace of the container, so it never keeps a dead one alive.
type renewer struct {
	client.Client
	ledger     *ledger.Ledger
	events     *agent.EventLog
	hostPrefix string
	// adopts reports whether the node's dhcp plugin is Cleat's. If so, the leases of the reference daemon are renewed too.
	adopts func() bool

	// newLeases has the leases that an ADD has just got.
	newLeases chan ledger.Tag
}

func newRenewer(book *ledger.Ledger, log *agent.EventLog, adopts func() bool) *renewer {
	return &renewer{Client: client.Default, ledger: book, events: log, adopts: adopts, newLeases: make(chan ledger.Tag, agent.MaxCalls)}
}

func (r *renewer) withEngine(work func(attach.Renewals) error) error {
	engine, err := attach.New(r.ledger, agent.Program)
	if err != nil {
		return err
	}
	defer engine.Close()
	engine.Observe = r.events.Record
	return work(attach.Renewals{Engine: engine, HostPrefix: r.hostPrefix})
}

func (r *renewer) answer(ctx context.Context, request agentapi.Request) (any, error) {
	switch request.Op {
	case agentapi.PingDHCP:
		return struct{}{}, nil
	case agentapi.AdvanceDHCP:
		return agent.WithBody(func(ctx context.Context, attempt agentapi.Attempt) (progress agentapi.Progress, err error) {
			err = r.withEngine(func(engine attach.Renewals) error {
				progress, err = r.acquire(ctx, engine, attempt)
				return err
			})
			return progress, err
		})(ctx, request)
	default:
		return nil, fmt.Errorf("`dhcp daemon` does not know the request %.40q; upgrade it", request.Op)
	}
}

// acquire makes one DHCP exchange for an ADD. The ADD holds the attachment's lock, and writes the result to the record.
func (r *renewer) acquire(ctx context.Context, engine attach.Renewals, attempt agentapi.Attempt) (progress agentapi.Progress, _ error) {
	tag := attempt.Key.Tag()
	record, err := r.ledger.Load(tag)
	if err != nil {
		return progress, err
	} else if record.DHCP() == nil {
		return progress, fmt.Errorf("the renewer does not find the lease in %s; "+
			"mount the plugins' ledger there, or set CLEAT_STATE_DIR", r.ledger.StateDir)
	}
	lease := *record.DHCP().DHCP
	ns, err := engine.Enter(record)
	if err != nil {
		return progress, err
	}
	wire, err := client.Connect(ns, lease.Link, func(send func() error) error {
		// Nothing is sent if the ADD was killed, and its lease has been removed or replaced since.
		if now, _ := r.ledger.Load(tag); now.DHCP() == nil || now.DHCP().DHCP.Began != lease.Began {
			return attach.ErrLeaseRemoved
		}
		return send()
	})
	if ns.Close(); err != nil {
		return progress, err
	}
	// Closing a packet socket waits for the kernel, and the pod should not wait for that.
	defer func() { go wire.Close() }()
	bounded, end := r.Client, lease.Began.Add(r.ResendTimeout)
	bounded.Timeout = min(r.Timeout, max(end.Until(), time.Second))
	if progress.Lease, err = bounded.Advance(ctx, wire, lease); err != nil {
		progress.Trouble, progress.Pause = err.Error(), r.Pause(attempt.Failures+1)
		progress.GiveUp = end.Until() < progress.Pause
	} else if progress.Lease.Grant != nil {
		logLease("leased", record, progress.Lease)
		select {
		case r.newLeases <- tag:
		default: // The next scan finds it.
		}
	}
	return progress, nil
}

func logLease(what string, record *ledger.Record, lease ledger.DHCP) {
	slog.Info(what+" "+lease.String(), "container", record.ContainerID, "network", record.Network)
}

// run keeps every lease until ctx ends. It releases none: the containers live on.
func (r *renewer) run(ctx context.Context) {
	var running sync.WaitGroup
	defer running.Wait()
	// wakeups has a channel for each lease's goroutine, which tells it that its attachment has got a new lease.
	wakeups, ended := map[ledger.Tag]chan struct{}{}, make(chan ledger.Tag)
	keep := func(tag ledger.Tag) {
		if wakeups[tag] == nil {
			wakeup := make(chan struct{}, 1)
			wakeups[tag] = wakeup
			running.Go(func() {
				r.keep(ctx, tag, wakeup)
				select {
				case ended <- tag:
				case <-ctx.Done():
				}
			})
		}
	}
	for scan := time.After(0); ; {
		select {
		case <-ctx.Done():
			return
		case <-scan:
			for _, tag := range r.scan() {
				keep(tag)
			}
			scan = time.After(rescan)
		case tag := <-r.newLeases:
			keep(tag)
			select {
			case wakeups[tag] <- struct{}{}:
			default:
			}
		case tag := <-ended:
			missed := len(wakeups[tag]) > 0
			if delete(wakeups, tag); missed {
				keep(tag)
			}
		}
	}
}

// scan lists the attachments that have leases. It first reaps the dead ones, and adopts the leases that nobody else renews.
func (r *renewer) scan() (tags []ledger.Tag) {
	err := r.withEngine(func(engine attach.Renewals) error {
		entries, err := r.ledger.All()
		leased := map[ledger.Tag]bool{}
		var others []dhcp.Served
		for _, entry := range entries {
			if entry.Record.DHCP() != nil {
				engine.ReapIfDead(entry.Tag)
				tags, leased[entry.Tag] = append(tags, entry.Tag), true
			} else if entry.Record != nil {
				if served, ok := dhcp.Delegated(entry.Record); ok {
					others = append(others, served)
				}
			}
		}
		if !r.adopts() {
			return err
		}
		for _, served := range append(others, dhcp.Cached(r.hostPrefix)...) {
			if !leased[served.Tag()] {
				tags, err = append(tags, served.Tag()), errors.Join(err, engine.Adopt(served, client.DefaultLease, func() bool {
					return !errors.Is(agentapi.Renewer(r.hostPrefix+served.Socket).Ping(), agentapi.ErrForeign)
				}))
			}
		}
		return err
	})
	if err != nil {
		r.events.Record(ledger.Event{Kind: ledger.Warned, Detail: "look for DHCP leases: " + err.Error()})
	}
	return tags
}
