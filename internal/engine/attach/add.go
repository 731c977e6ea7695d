package attach

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/cleatnet/cleat/internal/base/filelock"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/host/firewall"
	"github.com/cleatnet/cleat/internal/host/ipam"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Target is the container that an ADD is for.
type Target struct {
	ledger.Key
	Pod   ledger.Pod
	Netns string
	// Parent is set for a member of a network group.
	Parent *ledger.Key
	// AllowHost lets Netns be the caller's own namespace.
	AllowHost bool
}

// Attachment is an ADD in progress: one plugin's step.
type Attachment struct {
	*locked
	*retries
	// Namespace is the container's. It is nil only for IPAM with no namespace.
	Namespace *kernel.Namespace
	// Bridge is set once a veth has been made.
	Bridge netlink.Link
	// Primary is set by the plugins that make a cluster's pod network.
	Primary bool

	// recorded says that the record has this call's step.
	recorded bool
	// replaced says that an earlier ADD's record was corrupt or lost, so that its container may have left leases.
	replaced bool
	// changedReplies is changesReplies for the finished step.
	changedReplies bool
	choice         firewall.Choice
	// sweepOthers reaps a few other attachments. It runs once, at a moment when the call would otherwise wait.
	sweepOthers func()
}

// Prepare does the set-up that an ADD would otherwise wait for. A new process can run it while it reads its
// configuration.
func Prepare() {
	ledger.Prepare()
	kernel.PrepareSysctls()
}

// Add calls build to record and make one plugin's step. If that fails, Add removes what the step has made.
func (e *Engine) Add(target Target, role Role, build func(*Attachment) error) error {
	ns, err := e.open(target, role)
	if ns != nil {
		defer ns.Close()
	}
	if err != nil {
		return err
	}
	first, err := e.beginEpoch()
	if err != nil {
		return err
	}
	defer e.Finish()
	if stamp := e.Ledger.ClaimsStamp(); !stamp.Exists() {
		if _, err := e.importHost(importOptions{done: stamp.Exists}); errors.Is(err, filelock.ErrTimeout) {
			return err
		}
	}
	state := &retries{key: target.Key, imported: map[string]map[netip.Addr]ipam.Owner{}}
	var a *Attachment
	err = e.retry(state, func() error {
		l, err := e.lock(target.Tag(), role.access(target.Tag()))
		if err != nil {
			return err
		}
		defer l.unlock()
		a = &Attachment{locked: l, retries: state, Namespace: ns}
		return a.add(target, role, first && state.count == 0, build)
	})
	// This may lock another attachment, so it waits until this one's lock is free.
	if err == nil && ns != nil && a.changedReplies {
		e.afterAdd(a.record, ns, role.access)
	}
	return err
}

// add is one try at an ADD. first says that it is the epoch's first call, and so must judge every record.
func (a *Attachment) add(target Target, role Role, first bool, build func(*Attachment) error) (err error) {
	e := a.Engine
	if err := a.loadRecord(target, role); err != nil {
		return err
	}
	if a.sweepOthers = func() {}; first {
		e.sweepAll()
	} else if len(a.record.Steps) == 0 && a.count == 0 {
		a.sweepOthers = sync.OnceFunc(func() { e.sweepFew(target.Tag()) })
	}
	defer a.sweepOthers()

	step := new(ledger.Step)
	if err = build(a); err == nil && a.recorded {
		step = a.step()
		step.Done = true
		err = e.Ledger.Save(a.record)
		step.Done = err == nil
	}
	if err == nil {
		e.Report(ledger.Added, a.record, a.summary(*step))
		a.changedReplies = role != IPAM && changesReplies(*step)
		e.placePorts(a.record, false)
		a.clearAddresses((&ledger.Record{Steps: []ledger.Step{*step}}).Addresses())
	} else if a.recorded {
		a.preferAddresses()
		if undoErr := a.remove(a.isOwn); undoErr != nil {
			if c, found := errors.AsType[*conflict](err); found {
				err = c.error // Another try would only meet what this one has left.
			}
			err = fmt.Errorf("%w; undoing the ADD failed too, and DEL will try again: %w", err, undoErr)
		}
	}
	return err
}

// open opens the container's namespace and notes its identity, before anything is made.
func (e *Engine) open(target Target, role Role) (*kernel.Namespace, error) {
	e.Arriving, e.ArrivingID = nil, target.ContainerID
	ns, err := kernel.OpenNamespace(target.Netns)
	if err != nil && role == IPAM {
		return nil, nil // Some programs lease an address for no container, and name a dummy.
	} else if err != nil {
		return nil, cni.InvalidNetns.Errorf("CNI_NETNS: %w", err)
	}
	sandbox := ledger.Sandbox{Path: target.Netns}
	if sandbox.Identity, err = ns.Identity(); err != nil && role == IPAM {
		return ns, nil
	} else if err != nil {
		return ns, err
	}
	if sandbox.Matches(e.Host) && !target.AllowHost {
		return ns, cni.InvalidNetns.Errorf("CNI_NETNS %q is the host's own namespace; set CNI_NETNS_OVERRIDE=1 if that is meant",
			target.Netns)
	}
	sandbox.ID, err = ns.EnsureID(e.Ledger.AllocateNamespaceID)
	e.Arriving = &sandbox
	return ns, err
}

func (a *Attachment) preferAddresses() {
	for _, address := range a.record.Addresses() {
		a.previous = append(a.previous, address.Addr())
	}
}

// loadRecord loads or begins the attachment's record, and removes what this ADD supersedes.
func (a *Attachment) loadRecord(target Target, role Role) (err error) {
	tag := target.Tag()
	a.record, err = a.loadLatest(tag)
	if isCorrupt(err) || err == nil && role == Link && (a.record == nil || a.Superseded(a.record)) {
		err = a.supersedeUnrecorded(target.Key, role, err)
	}
	if err != nil {
		return err
	}
	if a.record != nil && !a.sameSandbox() {
		if err := a.remove(everything); err != nil {
			return fmt.Errorf("remove what an earlier container of this ID left: %w", err)
		}
		a.Report(ledger.TookOver, a.record, "the container's ID came again in another namespace, with no DEL between")
		a.record = nil
	}
	if a.record == nil {
		epoch := a.Epoch
		if !epoch.Host.Matches(a.Host) {
			epoch.Host, epoch.Initial = a.Host, kernel.InInitialNamespace()
		}
		a.record = &ledger.Record{
			Key: target.Key, Pod: target.Pod, Parent: target.Parent,
			Created: time.Now().UTC(), Began: ledger.Now(), Epoch: epoch, Sandbox: a.Arriving,
		}
		return nil
	}

	a.preferAddresses()
	if a.Arriving != nil {
		a.record.Sandbox = a.Arriving
	}
	if leases := a.record.Leases(); role == IPAM && leases != nil && a.Namespace != nil &&
		link.InUseInside(a.Namespace, target.IfName, leases.Addresses) {
		// The calling plugin would fail on the interface that exists, and its rollback would free the addresses in use there.
		return fmt.Errorf("%s has %v already, and duplicate allocation is not allowed; DEL it first", target.Key, leases.Addresses)
	}
	if target.Parent != nil && *target.Parent != target.Key {
		a.record.Parent = target.Parent
	}
	again := a.record.Veth() != nil || slices.ContainsFunc(a.record.Steps, func(step ledger.Step) bool { return step.Plugin == a.plugin })
	return a.remove(func(step ledger.Step) bool {
		// All that rests on the old link goes with it.
		return role.ownsAll(tag) && again && !step.Loopback || step.Plugin == a.plugin && (role == IPAM || !step.Done)
	})
}

// supersedeUnrecorded removes what an earlier ADD made, if its record is lost, has the error corruption, or has given way
// to an older one. Its link would keep an address that this ADD may need, and no record would lead DEL to its rules.
func (a *Attachment) supersedeUnrecorded(key ledger.Key, role Role, corruption error) error {
	// To keep its cost flat, a plain ADD looks only for a veth under its usual name.
	tag, thorough := key.Tag(), corruption != nil || a.count > 0
	veth, linked, _ := link.Recover(link.NewVeth(tag).Name)
	if !linked && thorough {
		veth, linked, _ = link.RecoverVeth(tag)
	}
	switch {
	case linked && role != Link:
		return fmt.Errorf("%w; DEL the attachment and ADD it again", corruption)
	case linked:
		a.previous = append(a.previous, link.GivenAddresses(veth)...)
	case thorough && role == Link:
		var err error
		if linked, err = link.DeleteSublink(ledger.Sublink{Mark: link.NewSublink(tag)}, a.Namespace, 0); err != nil {
			return err
		}
	}
	if a.replaced = linked || corruption != nil; !a.replaced {
		return nil
	}
	a.Report(ledger.Reaped, &ledger.Record{Key: key}, fmt.Sprint("added again, and ", cmp.Or(corruption, errNoRecord)))
	return a.removeByTag(tag)
}

// Supersede removes what the last ADD of a Meta plugin made. A plugin that has nothing to make does not call it, so
// that the earlier step stays.
func (a *Attachment) Supersede() error {
	if len(a.record.Steps) == 0 {
		return nil
	}
	return a.remove(func(step ledger.Step) bool { return step.Plugin == a.plugin && step.Done })
}

func (a *Attachment) sameSandbox() bool {
	if a.record.Sandbox == nil || a.Arriving == nil {
		return a.record.Epoch.ID == a.Epoch.ID && a.Death(a.record, "") == ""
	}
	return a.record.Sandbox.Same(*a.Arriving) && !a.Epoch.RebootedSince(a.record.Epoch)
}

func (a *Attachment) isOwn(step ledger.Step) bool { return step.Plugin == a.plugin && !step.Done }

func (a *Attachment) step() *ledger.Step {
	if i := slices.IndexFunc(a.record.Steps, a.isOwn); i >= 0 {
		return &a.record.Steps[i]
	}
	a.record.Steps = append(a.record.Steps, ledger.Step{Plugin: a.plugin})
	return &a.record.Steps[len(a.record.Steps)-1]
}

// Tag returns the attachment's tag.
func (a *Attachment) Tag() ledger.Tag { return a.record.Tag() }

// Warn logs something that does not fail the ADD.
func (a *Attachment) Warn(format string, args ...any) {
	a.Report(ledger.Warned, a.record, fmt.Sprintf(format, args...))
}

func (a *Attachment) summary(step ledger.Step) string {
	var facts []string
	for _, address := range (&ledger.Record{Steps: []ledger.Step{step}}).Addresses() {
		facts = append(facts, address.String())
	}
	if rules := step.Firewall; rules != nil {
		for _, mapping := range rules.Mappings()[:min(10, len(rules.Mappings()))] {
			facts = append(facts, fmt.Sprintf("%s->%s", mapping, mapping.ContainerPorts()))
		}
		facts = append(facts, "driver "+a.choice.String())
	}
	return strings.Join(facts, ", ")
}
