package attach

import (
	"cmp"
	"slices"
	"sync"

	"github.com/vishvananda/netlink"

	"github.com/cleatnet/cleat/internal/ledger"
)

// note adds parts to the call's step, and saves the record. Every part is recorded before it is made.
func (a *Attachment) note(parts ledger.Parts) error {
	before := slices.Clone(a.record.Steps)
	a.step().Merge(parts)
	if err := a.Ledger.Save(a.record); err != nil {
		a.record.Steps = before
		return err
	}
	a.recorded = true
	return nil
}

// making is one call of Make.
type making struct {
	*Attachment
	// createdVeth waits for the step's veth, and returns its host's end.
	createdVeth func() (netlink.Link, error)
	// linked waits until all but the firewall's rules is made.
	linked func() error
}

// Make records the parts and makes them. Parts of other kinds that the step has recorded before stay.
func (a *Attachment) Make(parts ledger.Parts) error {
	if parts == (ledger.Parts{}) {
		return nil
	}
	if parts.Veth != nil {
		parts.Veth.Primary = a.Primary
		parts.Veth.Separate = a.onSeparateBridge(parts.Veth)
	}
	if err := a.note(parts); err != nil {
		return err
	}
	m := &making{Attachment: a, createdVeth: func() (netlink.Link, error) { return nil, nil }}
	admitted := a.admit(parts)
	err := m.prepare(parts)
	if err := cmp.Or(admitted(), err, a.admitMemberVeth(parts)); err != nil {
		_, _ = m.createdVeth() // The rollback must find it, to remove it.
		return err
	}

	// Links and rules wait on different locks of the kernel's, so they are made side by side.
	m.linked = start(func() error { return m.make(parts, func(k kind) bool { return k.stage != rules }) })
	err = m.make(parts, func(k kind) bool { return k.stage == rules })
	a.sweepOthers()
	if err := cmp.Or(m.linked(), err); err != nil {
		return err
	}
	if port, _ := m.createdVeth(); port != nil {
		parts.Veth.Host.Index = port.Attrs().Index // It is saved with the finished step.
	}
	return nil
}

func (m *making) prepare(parts ledger.Parts) error {
	for _, k := range kindsIn(parts) {
		if k.prepare == nil {
			continue
		}
		if err := k.prepare(m, parts); err != nil {
			return err
		}
	}
	return nil
}

func (m *making) make(parts ledger.Parts, selected func(kind) bool) error {
	for _, k := range kindsIn(parts) {
		if k.make == nil || !selected(k) {
			continue
		}
		if err := k.make(m, parts); err != nil {
			return err
		}
	}
	return nil
}

// start runs job in a goroutine. The function that it returns waits for the job, and may be called more than once.
func start(job func() error) (wait func() error) {
	done := make(chan error, 1)
	go func() { done <- job() }()
	return sync.OnceValue(func() error { return <-done })
}
