package recovery

import "testing"

// Podman restarts a container under its ID, so a backup's record has the tag of the running one and another address.
func TestBackupOfAnEarlierContainerWithTheSameID(t *testing.T) {
	t.Parallel()
	n := newNode(t, drivers[*seed%2], bridge, 3)
	n.prime(cleat)
	earlier := n.start(cleat, n.newPod("earlier", 0))
	n.Sh("cp -a %s %s", stateDir, olderCopy)
	n.Del(n.network, earlier.call)
	n.kill(earlier)
	later := n.newPod("later", 1)
	later.call.ID = earlier.call.ID
	later.wantPort(earlier.port)
	n.start(cleat, later)

	n.Sh("rm -r /run/cleat %s; cp -a %s %[1]s", stateDir, olderCopy)
	other := n.start(cleat, n.newPod("other", 2))
	n.succeeds(n.command("repair"))
	n.serves("after the restore", later)

	n.Del(n.network, later.call)
	n.Del(n.network, other.call)
	n.none("in the end, the host has gained", n.gained())
}
