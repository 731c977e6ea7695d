package recovery

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// Podman restarts a container under its ID, so a backup's record has the tag of the running one and another address.
func TestBackupOfAnEarlierContainerWithTheSameID(t *testing.T) {
	t.Parallel()
	n := newNode(t, drivers[*seed%2], bridge, 3)
	n.prime(cleat)
	earlier := n.start(cleat, n.newPod("earlier", 0))
	n.Sh("cp -a %s %s", stateDir, olderCopy)
	n.Del(n.Network, earlier.Call)
	n.kill(earlier)
	later := n.newPod("later", 1)
	later.Call.ID = earlier.Call.ID
	later.Publish(earlier.Ports[0])
	n.start(cleat, later)

	n.restoreBackup()
	other := n.start(cleat, n.newPod("other", 2))
	n.succeeds(n.command("repair"))
	n.serves("after the restore", later)

	n.Del(n.Network, later.Call)
	n.Del(n.Network, other.Call)
	n.none("in the end, the host has gained", n.gained())
}

// An operator who is told that it may be dead would cut it off.
func TestCommandsSayThatAContainerWithNoRecordLives(t *testing.T) {
	t.Parallel()
	n := newNode(t, "nft", bridge, 2)
	living := n.start(cleat, n.newPod("living", 0))
	n.Sh("rm -r /run/cleat %s", stateDir)
	for args, want := range map[string]string{"inspect 10.89.0.2": ": alive", "doctor": "is running", "gc": "Nothing to remove"} {
		if out, err := n.command(args + " --conf-dir " + confDir + " 2>&1 | cat"); !strings.Contains(out, want) || strings.Contains(out, "--force") {
			t.Errorf("cleat %s says (%v):\n%s\nwant %q, and no advice to use force", args, err, out, want)
		}
	}
	n.serves("after the commands", living)
}

// leadsNowhere fails the test if a host port answers in either family.
func (n *node) leadsNowhere(when string, port int) {
	n.t.Helper()
	for _, host := range n.Addresses() {
		if reply, err := n.Outside.Fetch("tcp", host, port, 200*time.Millisecond); err == nil {
			n.t.Errorf("%s, %s port %d leads to %s", when, host, port, reply.Name)
		}
	}
}

// A deleted container's namespace may outlive its DEL. Without /run/cleat, nothing says that its restored record did too.
func TestBackupOfADeletedContainerWhoseAddressHasPassedOn(t *testing.T) {
	t.Parallel()
	for i, test := range []struct {
		kind kind
		by   maker
	}{{bridge, cleat}, {bridge, reference}, {macvlan, cleat}} {
		t.Run(fmt.Sprint(test.kind, "/", test.by), func(t *testing.T) {
			t.Parallel()
			n := newNode(t, drivers[(i+*seed)%2], test.kind, 2)
			deleted := n.start(cleat, n.newPod("deleted", 0))
			n.Sh("cp -a %s %s", stateDir, olderCopy)
			n.Del(n.Network, deleted.Call)
			heir := n.newPod("heir", 0)
			heir.Publish(8100)
			n.start(test.by, heir)

			n.restoreBackup()
			n.start(cleat, n.newPod("other", 1))
			_, _ = n.command("repair") // It tells of the missing link.
			n.leadsNowhere("after the restore", deleted.Ports[0])

			n.Del(n.Network, deleted.Call)
			if err := n.add(n.newPod("third", 0)); !refused(err, cni.NoAddress) {
				t.Errorf("after the deleted container's second DEL, an ADD that asks for the heir's address gives: %v", err)
			}
			n.serves("in the end", heir)
		})
	}
}

// With no masquerade and no firewall plugin, the new container has no rule that would replace the dead one's.
func TestAddressOfADeadContainerWhoseLeaseWasCleared(t *testing.T) {
	t.Parallel()
	n := newNode(t, drivers[*seed%2], bridge, 6)
	n.Network = list(strings.Replace(bridge.first(addresses(5)), `"ipMasq": true`, `"ipMasq": false`, 1), chained("portmap"))
	dead := n.start(cleat, n.newPod("dead", 0))
	dead.Sh("ip link del eth0")
	heir := n.newPod("heir", 0)
	heir.Publish()
	// This ADD's sweep passes over an attachment that is locked.
	var lock *ledger.Lock
	n.Must(func() (err error) {
		book := ledger.Ledger{StateDir: stateDir + "/cleat"}
		lock, err = book.Lock(ledger.Key{Network: "web", ContainerID: dead.Call.ID, IfName: "eth0"}.Tag(), ledger.Try)
		return err
	})
	defer lock.Release()
	n.Sh("rm -r %s", leases)
	n.start(cleat, heir)
	n.leadsNowhere("after the heir's ADD", dead.Ports[0])
}

// On a disk that takes no writes, the copy is all that is left of a corrupt record.
func TestImportKeepsTheCopyOfARecordThatItCannotPutBack(t *testing.T) {
	t.Parallel()
	n := newNode(t, "nft", macvlan, 2)
	n.prime(cleat)
	living := n.start(cleat, n.newPod("living", 0))
	n.Corrupt("zeros", records, leases+"/10.*", leases+"/fd00*")
	n.Sh("mount --bind -o ro %s %[1]s", stateDir)
	_, _ = n.command("repair") // It may well tell of the disk.
	n.Sh("umount %s", stateDir)

	n.succeeds(n.command("repair"))
	if state := n.States()[living.ID]; state != "alive" {
		t.Errorf("on a writable disk, its state is %q", state)
	}
	n.Del(n.Network, living.Call)
	n.none("in the end, the host has gained", n.gained())
}

// The backup lists one user of route_localnet, whose DEL comes before anything has counted the other.
func TestLoopbackPortOfAContainerThatABackupLacks(t *testing.T) {
	t.Parallel()
	n := newNode(t, drivers[*seed%2], bridge, 2)
	n.Network = list(bridge.first(addresses(1)), chained("portmap"))
	n.prime(cleat)
	earlier := n.start(cleat, n.newPod("earlier", 0))
	n.Sh("cp -a %s %s", stateDir, olderCopy)
	later := n.start(cleat, n.newPod("later", 1))
	n.restoreBackup()

	n.Del(n.Network, earlier.Call)
	if err := n.answers(n.Namespace, "its host port", later.ID, "127.0.0.1", later.Ports[0]); err != nil {
		t.Error(err)
	}
	n.Sh("rm -r /run/cleat")
	n.Del(n.Network, later.Call)
	n.none("in the end, the host has gained", n.gained())
}

// restoreBackup also deletes the copies of the records, so that only the kernel can tell what is out of date.
func (n *node) restoreBackup() { n.Sh("rm -r /run/cleat %s; cp -a %s %[1]s", stateDir, olderCopy) }

// The restored lease names the running container too, and would go with the earlier one's record.
func TestBackupOfAnEarlierMacvlanWithTheSameIDAndAddress(t *testing.T) {
	t.Parallel()
	n := newNode(t, "nft", macvlan, 2)
	n.prime(cleat)
	earlier := n.start(cleat, n.newPod("earlier", 0))
	n.Sh("cp -a %s %s", stateDir, olderCopy)
	n.Del(n.Network, earlier.Call)
	n.kill(earlier)
	later := n.newPod("later", 0)
	later.Call.ID = earlier.Call.ID
	n.start(cleat, later)

	n.restoreBackup()
	n.succeeds(n.gc())
	n.succeeds(n.Try("ls " + leases + "/10.89.0.2 " + leases + "/fd00:89::2"))
	if out, _ := n.command("inspect 10.89.0.2 --conf-dir " + confDir); strings.Contains(out, earlier.Path) {
		t.Errorf("the earlier container's record speaks for the later one:\n%s", out)
	}
	n.serves("after the restore", later)

	n.Del(n.Network, later.Call)
	n.none("in the end, the host has gained", n.gained())
}

func TestRestoredRecordGetsNoRulesBackInReportOnlyMode(t *testing.T) {
	t.Parallel()
	n := newNode(t, drivers[*seed%2], bridge, 2)
	deleted := n.start(cleat, n.newPod("deleted", 0))
	n.Sh("cp -a %s %s", stateDir, olderCopy)
	n.Del(n.Network, deleted.Call)
	n.kill(deleted)
	heir := n.newPod("heir", 0)
	heir.Publish(8100)
	n.start(cleat, heir)

	n.restoreBackup()
	n.Cleat("reaper report-only")
	n.start(cleat, n.newPod("other", 1))
	_, _ = n.command("repair") // It may tell of the dead.
	n.leadsNowhere("after the restore", deleted.Ports[0])
	n.serves("after the restore", heir)
}

// The record has only the step of portmap, and the deleted container's namespace lives on.
func TestRestoredRecordOfAnotherPluginsLinkGetsNoRulesBack(t *testing.T) {
	t.Parallel()
	n := newNode(t, drivers[*seed%2], bridge, 2)
	n.WithPlugins()
	for _, plugin := range []string{"bridge", "host-local"} {
		n.Script(plugin, "exec "+nettest.Reference+"/"+plugin)
	}
	deleted := n.start(cleat, n.newPod("deleted", 0))
	n.Sh("cp -a %s %s", stateDir, olderCopy)
	n.Del(n.Network, deleted.Call)
	heir := n.newPod("heir", 0)
	heir.Publish(8100)
	n.start(cleat, heir)

	n.restoreBackup()
	other := n.start(cleat, n.newPod("other", 1))
	for range 2 { // The first must not make the record look current.
		_, _ = n.command("repair") // It tells of the missing rules.
	}
	n.leadsNowhere("after the restore", deleted.Ports[0])
	n.serves("after the restore", heir, other)
}

// The reference firewall plugin's rules name only an address.
func TestLateDELOnARestoredLeaseKeepsTheNextHoldersForwarding(t *testing.T) {
	t.Parallel()
	n := newNode(t, "nft", bridge, 2)
	deleted := n.start(reference, n.newPod("deleted", 0))
	n.Sh("cp -a %s %s", stateDir, olderCopy)
	n.Del(n.Network, deleted.Call)
	heir := n.newPod("heir", 0)
	heir.Publish(8100)
	n.start(reference, heir)
	accepts := func() string { return n.Sh("iptables-nft -S CNI-FORWARD; ip6tables-nft -S CNI-FORWARD") }
	before := accepts()

	n.restoreBackup()
	n.Del(n.Network, deleted.Call)
	if after := accepts(); after != before || !strings.Contains(after, "10.89.0.2") {
		t.Errorf("the heir's forwarding rules were\n%s\nand after the other's DEL they are\n%s", before, after)
	}
}
