package agent

import (
	"testing"

	"github.com/cleatnet/cleat/internal/base/filelock"
)

// The holders never let go, and a lock's timeout is longer than heals waits.
func TestNothingThatHangsDelaysOtherRepairs(t *testing.T) {
	t.Parallel()
	n := standalone(t)
	local := func(name, subnet string) string {
		return conflist(name, `{"type": "bridge", "bridge": "`+name+`0", "isGateway": true, "ipam": {"type": "host-local", "subnet": "`+subnet+`"}}`)
	}
	n.Script("slow", `if [ $CNI_COMMAND = DEL ]; then touch /run/hung; while [ -e /run/hung ]; do sleep 0.1; done; fi
		echo '{"cniVersion": "1.0.0", "ips": [{"address": "10.30.0.2/24"}]}'`)
	stuck := n.pod("stuck", conflist("slow", `{"type": "bridge", "bridge": "slow0", "ipam": {"type": "slow"}}`))
	leased, living := n.pod("leased", local("leased", "10.88.0.0/24")), n.pod("living", local("web", "10.89.0.0/24"))

	deleted := make(chan error, 1)
	go func() { deleted <- stuck.Run("DEL") }()
	n.awaitThat("test -e /run/hung")
	var store, firewall *filelock.Lock
	n.Must(func() (err error) {
		if store, err = filelock.Whole("/var/lib/cni/networks/leased/lock", 0o600); err == nil {
			firewall, err = filelock.Byte("/var/lib/cni/cleat/lock", 0, true)
		}
		return err
	})
	lease := "/var/lib/cni/networks/leased/" + leased.Result.Addr(0)
	n.Sh("rm %s", lease)
	n.heals("attachment", 2, "ip -4 addr flush dev web0")
	n.heals("attachment", 1, "ip link set %s down", vethOf(living))

	store.Release()
	firewall.Release()
	n.awaitThat("test -s %s", lease)
	n.Sh("rm /run/hung")
	if err := <-deleted; err != nil {
		t.Error(err)
	}
}
