package lifecycle

import (
	"errors"
	"net/netip"
	"sync"
	"testing"

	"github.com/vishvananda/netlink"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// Whole ADDs meet in the kernel's window too seldom, so this repeats the one step.
func TestForwardingTurnedOnByManyAtOnce(t *testing.T) {
	h := nettest.NewHost(t, nettest.Plugins)
	book := &ledger.Ledger{StateDir: t.TempDir()}
	stop := meanwhile(func() error {
		return h.Do(func() error {
			busy := &netlink.Veth{LinkAttrs: netlink.LinkAttrs{Name: "busy0"}, PeerName: "busy1"}
			return errors.Join(netlink.LinkAdd(busy), netlink.LinkSetUp(busy), netlink.LinkDel(busy))
		})
	})
	defer func() {
		if err := stop(); err != nil {
			t.Error(err)
		}
	}()
	for round := range 4000 {
		h.Must(func() error { return kernel.Forwarding(kernel.IPv4).Set("0") })
		var calls sync.WaitGroup
		for range 6 {
			calls.Go(func() {
				if err := h.Do(func() error { return link.Forward([]netip.Prefix{netip.MustParsePrefix("10.89.0.2/24")}, book) }); err != nil {
					t.Error(err)
				}
			})
		}
		calls.Wait()
		var forwards string
		h.Must(func() (err error) { forwards, err = kernel.LinkSysctl("ipv4", "lo", "forwarding").Get(); return err })
		if forwards != "1" {
			t.Fatalf("in round %d, the links were left not forwarding", round)
		}
	}
}
