package commands

import (
	"slices"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func TestGC(t *testing.T) {
	onEachBackend(t, func(t *testing.T, backend string) {
		n := installed(t, native, backend)
		living := startPod(n, "living", 8080)
		n.Del(native, startPod(n, "warm", 8081).Call)
		before := n.Snapshot()
		dead, broken := startPod(n, "dead", 8081), startPod(n, "broken1", 8082)
		n.Kill(dead.Container)
		broken.Sh("ip link del eth0")
		n.Sh(`mkdir /var/lib/cni/networks/lan; printf 'broken2\r\neth0' >/var/lib/cni/networks/lan/172.16.0.9`)

		wantUntouched(n, func() {
			runCleat(n, 0, "gc --dry-run", "would remove  dead", "no longer knows its namespace", "!living")
			runCleat(n, 0, "gc --dry-run --force broken1", "would remove")
		})
		type disposal struct{ ID, Action string }
		got := expect.Decode[[]disposal](t, runCleat(n, 0, "gc --json"))
		if want := []disposal{{"dead", "removed"}, {"broken1", "kept"}, {"broken2", "kept"}}; !slices.Equal(got, want) {
			t.Fatalf("got %v, want %v", got, want)
		}
		runCleat(n, 0, "gc", "cleat gc --force ID", "!dead ")
		runCleat(n, 1, "gc --force broken", "several IDs")
		runCleat(n, 1, "gc --force l", "is alive")
		runCleat(n, 1, "gc --force nobody", "nothing here")
		runCleat(n, 1, "gc --force ''", "nothing here")
		runCleat(n, 0, "gc --force broken1", "removed", "!broken2")
		runCleat(n, 0, "gc --force brok", "removed")
		runCleat(n, 0, "gc", "Nothing to remove")
		runCleat(n, 0, "events", "the operator forced it")

		n.Sh("rm /var/lib/cni/networks/lan/lock")
		n.Unchanged(before)
		n.Serves(living)
	})
}

func TestReaperThatOnlyReports(t *testing.T) {
	t.Parallel()
	n := installed(t, native, "nft")
	runCleat(n, 0, "reaper", "on")
	runCleat(n, 0, "reaper report-only")
	runCleat(n, 0, "reaper --json", `"report-only"`)
	n.Kill(startPod(n, "dead", 8080).Container)

	successor := newPod(n, "successor", 8080)
	if _, err := n.Chain("ADD", native, successor.Call); err == nil {
		t.Fatal("it took the port")
	} else {
		expect.Contains(t, err.Error(), "container dead", "cleat gc")
	}
	startPod(n, "other", 8081)
	if events := n.Events("would-reap"); len(events) == 0 || events[0].ContainerID != "dead" || len(n.Events("reap")) > 0 {
		t.Fatalf("the log has:\n%s", n.Cleat("events"))
	}
	runCleat(n, 1, "doctor", "the reaper only reports")
	runCleat(n, 0, "ps", "10.89.0.2/28", "8080/tcp")

	runCleat(n, 0, "gc", "removed")
	n.Add(native, successor.Call)
	runCleat(n, 0, "reaper on")
	n.Kill(successor.Container)
	n.Serves(startPod(n, "third", 8080))
}

// An ifb exists a moment before its filter does, and Cleat's a moment before its alias.
// Each test takes a finished one back to that moment.
const findShaping = `ifb=$(ip -brief link show type ifb | sed 's/ .*//')
port=$(ip -brief link show master br0 | sed 's/@.*//')
`

func TestGCKeepsAnIFBThatARecordNames(t *testing.T) {
	t.Parallel()
	n := installed(t, native, "nft")
	startPod(n, "a", 8080)
	n.Sh("%s", findShaping+`tc filter del dev $port parent ffff:; ip link set $ifb alias ""`)
	runCleat(n, 0, "gc", "!removed")
	expect.Contains(t, n.Sh("ip -brief link show type ifb"), "bwp")
}

func TestGCKeepsAnIFBThatIsFedMeanwhile(t *testing.T) {
	t.Parallel()
	n := withReference(t, chain, "nft")
	p := startPod(n, "a", 8080)
	// The leases' lock stops gc after it has listed the links, and before it looks for running ADDs.
	out := runScript(n, 0, findShaping+`tc filter del dev $port parent ffff:
		exec 9>/var/lib/cni/networks/web/lock; flock 9
		`+nettest.Plugins+`/cleat gc 9>&- &
		timeout 30 sh -c "until ls -l /proc/$!/fd | grep -q web/lock; do sleep 0.01; done" || exit
		tc filter add dev $port parent ffff: protocol all u32 match u32 0 0 action mirred egress redirect dev $ifb
		flock -u 9; wait $!`)
	expect.Contains(t, out, "!removed")
	n.Serves(p)
}
