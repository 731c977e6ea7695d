package link

import (
	"testing"

	"github.com/vishvananda/netlink/nl"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// A namespace can end between the look-up of its ID and the list of its links.
func TestSublinkOfANamespaceThatHasJustEndedIsGone(t *testing.T) {
	nl.EnableErrorMessageReporting = true // As both programs set it.
	sub := ledger.Sublink{Mark: NewSublink(ledger.Key{Network: "lan", ContainerID: "c", IfName: "eth0"}.Tag())}
	if err := nettest.NewHost(t, "").Do(func() error { _, err := deleteSublinkIn(kernel.NoID.Next(), sub); return err }); err != nil {
		t.Fatal(err)
	}
}
