package link

import (
	"errors"
	"fmt"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Linux drops the packets that a link sends while a qdisc is being added to it or deleted. Adding and deleting filters
// loses nothing. So a link that containers share never loses the localnet filter's qdisc while in use, and a link of
// Cleat's gets that qdisc before it has any traffic.

// The kinds of qdisc for a link's incoming packets. Clsact also supports egress filters, which Ingress would
// silently run on incoming packets.
const (
	Clsact  = "clsact"
	Ingress = "ingress"
	noQdisc = "none"
)

var ingressQdisc = setting{name: "qdisc", get: ingressKind, set: func(on netlink.Link, kind string) error {
	if kind == noQdisc {
		return RemoveIdleQdisc(on, Clsact)
	}
	return EnsureQdisc(on, kind)
}}

func ingressKind(on netlink.Link) (string, error) {
	qdiscs, err := kernel.Dump(func() ([]netlink.Qdisc, error) { return netlink.QdiscList(on) })
	for _, qdisc := range qdiscs {
		if qdisc.Attrs().Parent == netlink.HANDLE_INGRESS {
			return qdisc.Type(), nil
		}
	}
	return noQdisc, err
}

// HasIngressQdisc reports whether a link has a qdisc of either kind.
func HasIngressQdisc(on netlink.Link) bool {
	kind, _ := ingressKind(on)
	return kind != noQdisc
}

func qdiscOf(on netlink.Link, kind string) netlink.Qdisc {
	attrs := netlink.QdiscAttrs{LinkIndex: on.Attrs().Index, Handle: netlink.MakeHandle(0xffff, 0), Parent: netlink.HANDLE_INGRESS}
	if kind == Ingress {
		return &netlink.Ingress{QdiscAttrs: attrs}
	}
	return &netlink.Clsact{QdiscAttrs: attrs}
}

// EnsureQdisc gives a link a qdisc of the given kind, unless it already has a clsact or an ingress qdisc.
func EnsureQdisc(on netlink.Link, kind string) error {
	if err := netlink.QdiscAdd(qdiscOf(on, kind)); !errors.Is(err, unix.EEXIST) {
		return err
	}
	return nil
}

// prepareQdisc adds the qdisc to a link of Cleat's that has no traffic yet. It ignores errors: if the kernel lacks the
// qdisc, publishing the first port reports that.
func prepareQdisc(on netlink.Link) { _ = EnsureQdisc(on, Clsact) }

// EnsureSharedQdisc is EnsureQdisc for a link that outlives its containers. On a foreign link it records the qdisc, so
// that uninstalling removes it.
func EnsureSharedQdisc(on netlink.Link, book *ledger.Ledger) error {
	if IsOwn(on) {
		return EnsureQdisc(on, Clsact)
	} else if kind, err := ingressKind(on); err != nil || kind != noQdisc {
		return err
	}
	return ingressQdisc.ensure(on, Clsact, book)
}

// Filters lists a link's filters of one direction.
func Filters(on netlink.Link, parent uint32) ([]netlink.Filter, error) {
	filters, err := kernel.Dump(func() ([]netlink.Filter, error) { return netlink.FilterList(on, parent) })
	if err != nil {
		return nil, fmt.Errorf("list the filters of %s: %w", on.Attrs().Name, err)
	}
	return filters, nil
}

// RemoveIdleQdisc deletes a qdisc of one of those kinds, if it has no filter.
func RemoveIdleQdisc(on netlink.Link, kinds ...string) error {
	in, inErr := Filters(on, netlink.HANDLE_MIN_INGRESS)
	out, outErr := Filters(on, netlink.HANDLE_MIN_EGRESS)
	if err := errors.Join(inErr, outErr); err != nil || len(in)+len(out) > 0 {
		return err
	}
	for _, kind := range kinds {
		switch err := netlink.QdiscDel(qdiscOf(on, kind)); {
		case errors.Is(err, unix.EINVAL): // There is none, or one of the other kind.
		case errors.Is(err, unix.ENODEV), errors.Is(err, unix.ENOENT):
			return nil
		default:
			return err
		}
	}
	return nil
}
