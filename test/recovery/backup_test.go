package recovery

import (
	"strings"
	"testing"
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

	n.Sh("rm -r /run/cleat %s; cp -a %s %[1]s", stateDir, olderCopy)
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
