package nft

import (
	"errors"
	"strings"
	"testing"

	"github.com/google/nftables"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

var filter = TableID{nftables.TableFamilyINet, "filter"}

func TestDeleteSparesWhatAReloadGaveTheHandle(t *testing.T) {
	host := nettest.NewHost(t, "")
	const load = "nft 'flush ruleset; table inet filter { chain CLEAT_FORWARD { }; chain forward { %s; }; }'"
	host.Sh(load, "jump CLEAT_FORWARD")
	var conn Conn
	defer conn.Close()
	var read []ForeignRule
	host.Must(func() (err error) {
		read, err = conn.Rules(filter)
		return err
	})
	deleteAfter := func(rule string) string {
		host.Sh(load, rule)
		host.Must(func() error { return conn.Delete(filter, read, nil) })
		return host.Sh("nft list chain inet filter forward")
	}
	if left := deleteAfter("tcp dport 25 drop"); !strings.Contains(left, "dport 25") {
		t.Errorf("the administrator's rule is gone:\n%s", left)
	}
	if left := deleteAfter("jump CLEAT_FORWARD"); strings.Contains(left, "jump") {
		t.Errorf("the same rule is left:\n%s", left)
	}
}

func TestCommitHoldsForOneGeneration(t *testing.T) {
	host := nettest.NewHost(t, "")
	var conn Conn
	defer conn.Close()
	var generation uint32
	host.Must(func() (err error) {
		generation, err = conn.Generation()
		return err
	})
	host.Sh("nft add table inet filter")
	request, _ := message(unix.NFNL_SUBSYS_NFTABLES<<8|unix.NFT_MSG_DELTABLE, filter.Family, 0, named(unix.NFTA_TABLE_NAME, filter.Name))
	if err := host.Do(func() error { return conn.commitAt(generation, []netlink.Message{request}) }); !errors.Is(err, unix.ERESTART) {
		t.Errorf("got %v, want ERESTART", err)
	}
	host.Sh("nft list table inet filter")
}
