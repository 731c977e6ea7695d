package commands

import (
	"strings"
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

type finding struct{ Level, Topic, Message, Fix string }

// wantDiagnosis fails the test unless the doctor, changing nothing, finds a problem with these words in it or its fix.
func wantDiagnosis(n *nettest.Node, topic string, words ...string) {
	n.T.Helper()
	var text strings.Builder
	wantUntouched(n, func() {
		for _, f := range expect.Decode[[]finding](n.T, runCleat(n, 1, "doctor --json")) {
			if f.Level != "ok" && f.Fix == "" {
				n.T.Errorf("no fix for: %s", f.Message)
			}
			if f.Level == "problem" && f.Topic == topic {
				text.WriteString(f.Message + " => " + f.Fix + "\n")
			}
		}
	})
	expect.Contains(n.T, text.String(), words...)
}

func TestDoctorOnAHealthyHost(t *testing.T) {
	onEachBackend(t, func(t *testing.T, backend string) {
		n := installed(t, chain, backend)
		why := map[string]string{
			"nft":    "nft, since iptables-legacy holds no rules",
			"legacy": "iptables-legacy, since the kubelet's hint chains are in iptables-legacy",
		}[backend]
		wantUntouched(n, func() { runCleat(n, 0, "doctor", why, "Problems found: 0") })
		startPod(n, "a", 8080)
		wantUntouched(n, func() { runCleat(n, 0, "doctor", "1 living attachment", "!note", "!\x1b") })
	})
}

func TestDoctorOnConfiguration(t *testing.T) {
	t.Parallel()
	n := installed(t, chain, "nft")
	for _, test := range []struct{ from, to, message, fix string }{
		{`"ipMasq"`, `"ipMask"`, "ipMask", `"ipMasq"`},
		{`"hairpinMode"`, `"hairpinMdoe"`, "hairpinMdoe", `"hairpinMode"`},
		{`{"subnet": "fd00:89::/64"}`, `{"subnet": "fd00:89::/64", "gatway": "fd00:89::9"}`, "ipam.ranges[1][0].gatway", `"gateway"`},
		{`"portMappings"`, `"portMapping"`, "capabilities.portMapping", `"portMappings"`},
		{`"name"`, `"cniVersons": [], "name"`, "cniVersons", `"cniVersions"`},
		{`"type": "firewall"`, `"type": "firewal"`, "not in /opt/cni/bin", `"firewall"`},
		{`10.89.0.0/28`, `10.89.0.1/28`, "ipam.ranges[0][0].subnet", "correct that key"},
		{`{`, "\ufeff{", "byte-order mark", "no BOM"},
		{`1400`, `"1400"`, "mtu", "correct that key"},
		{`"ipMasq": true,`, `"ipMasq": true`, "10-web.conflist:2", "correct the file"},
	} {
		n.WriteFile("/etc/cni/net.d/10-web.conflist", strings.Replace(chain, test.from, test.to, 1))
		wantDiagnosis(n, "configuration", test.message, test.fix)
	}
	n.WriteFile("/etc/cni/net.d/10-web.conflist", strings.NewReplacer("\n", "\r\n", "ipMasq", "IPMASQ").Replace(chain))
	runCleat(n, 0, "doctor", "1 network in /etc/cni/net.d, with no errors")
}

func TestDoctorBeforeSwitching(t *testing.T) {
	t.Parallel()
	n := withReference(t, strings.Replace(chain, `"ipMasq"`, `"vlan": 7000, "ipMasq"`, 1), "nft")
	runCleat(n, 0, "doctor", "Cleat's plugin would refuse this: vlan")
	runCleat(n, 0, "install --replace")
	wantDiagnosis(n, "configuration", "vlan")
}

func TestDoctorAdvisesAnInstallThatWorks(t *testing.T) {
	t.Parallel()
	n := withReference(t, native, "nft")
	wantDiagnosis(n, "configuration", "plugin cleat: it is not in /opt/cni/bin", "--replace")
}

func TestDoctorCountsADeadContainerOnce(t *testing.T) {
	t.Parallel()
	n := installed(t, native, "nft")
	pod := startPod(n, "a")
	second := pod.Call
	second.IfName = "net1"
	n.Add(`{"cniVersion": "1.0.0", "name": "back", "plugins": [{"type": "cleat", "subnets": ["10.90.0.0/24"], "routes": []}]}`, second)
	n.Kill(pod.Container)
	runCleat(n, 1, "doctor", "1 more dead attachment", "Problems found: 1")
}

func TestDoctorOnALostRecord(t *testing.T) {
	t.Parallel()
	n := installed(t, native, "nft")
	startPod(n, "a", 8080)
	n.Sh("nft flush ruleset; rm -r /var/lib/cni/*")
	wantDiagnosis(n, "attachments", "attachment veth", "may be missing", "cleat repair", "!container veth")
}

func TestDoctorOnTheHost(t *testing.T) {
	onEachBackend(t, func(t *testing.T, backend string) {
		n := installed(t, strings.Replace(chain, "/28", "/29", 1), backend)
		pods := []*nettest.Pod{startPod(n, "a"), startPod(n, "b"), startPod(n, "c"), startPod(n, "d")}
		wantDiagnosis(n, "addresses", "4 of the 5 addresses", "widen the range")

		n.Kill(pods[0].Container)
		pods[1].Sh("ip link del eth0")
		wantDiagnosis(n, "attachments", "container a on network web) is dead", "cleat gc", "container b on network web) is broken", "restart")

		n.OwnTable("inet house", "door")
		wantDiagnosis(n, "firewall", "chain door of nftables table inet house")

		n.Sh("iptables -P FORWARD DROP")
		n.WriteFile("/etc/cni/net.d/10-web.conflist", strings.Replace(chain, `{"type": "firewall"}, `, "", 1))
		wantDiagnosis(n, "firewall", "iptables-"+backend+" (IPv4) has a DROP", `add {"type": "firewall"}`)

		expect.Contains(t, runScript(n, 1, "CLEAT_WITHOUT=netns-cookie,inet-nat /opt/cni/bin/cleat doctor"), "no namespace cookies",
			map[string]string{"nft": "NAT in the inet family", "legacy": "hint chains"}[backend])
	})
}

func TestRepair(t *testing.T) {
	onEachBackend(t, func(t *testing.T, backend string) {
		n := installed(t, native, backend)
		runCleat(n, 0, "repair", "Nothing was missing")
		a, b := startPod(n, "a", 8080), startPod(n, "b", 8081)
		n.Outside.Serve("outside", 80)
		port := a.Result.Interfaces[1].Name
		healthy := n.Snapshot()
		for _, damage := range []string{
			"nft flush ruleset; iptables -t mangle -N KUBE-IPTABLES-HINT 2>/dev/null || iptables -t nat -F",
			"ip route del 10.89.0.0/28; ip route del fd00:89::/64",
			"echo 0 >/proc/sys/net/ipv4/ip_forward",
			"echo 0 >/proc/sys/net/ipv4/conf/br0/route_localnet",
			"echo 1 >/proc/sys/net/ipv6/conf/br0/accept_ra",
			"ip addr flush dev br0 scope global",
			"ip link set " + port + " nomaster down",
			"tc qdisc del dev " + port + " root; ip link del " + a.Result.Interfaces[3].Name,
			"rm /var/lib/cni/networks/web/10.89.0.2",
			"ip link del br0",
		} {
			a.Reaches("outside", nettest.OutsideV4, 80) // It now remembers the gateway's MAC address.
			n.Sh("%s", damage)
			wantDiagnosis(n, "drift", "container a", "cleat repair")
			runCleat(n, 0, "repair", "repaired", "!remains")
			runCleat(n, 0, "doctor")
			if _, err := a.Fetch("udp", nettest.OutsideV4, 80, 10*time.Second); err != nil {
				t.Fatalf("after %s: %v", damage, err)
			}
			n.Serves(a, b)
			n.Reaches("a", "127.0.0.1", 8080)
			if !strings.HasPrefix(damage, "nft") {
				n.Unchanged(healthy)
			}
			healthy = n.Snapshot()
		}

		// It cannot make a link again, and revives no mapping that leads to a dead container or to one with no link.
		startPod(n, "c", 8082)
		n.Kill(b.Container)
		a.Sh("ip link del eth0")
		n.Sh("nft flush ruleset; iptables -t nat -F")
		results := expect.Decode[[]struct{ Remaining []string }](t, runCleat(n, 1, "repair --json", "restart the container"))
		if len(results) != 2 || len(results[0].Remaining) != 1 || len(results[1].Remaining) != 0 {
			t.Errorf("got %+v, want only the lost link to remain", results)
		}
		expect.Contains(t, n.Rules(), "8082", "!8080", "!8081")
	})
}

func TestBundleHasNoCredentials(t *testing.T) {
	t.Parallel()
	n := installed(t, strings.Replace(chain, `"type": "host-local",`,
		`"type": "vault", "apiToken": "hunter2-token", "login": {"name": "hunter2-name", "pin": 90817263},`, 1), "nft")
	n.WriteFile("/opt/cni/bin/vault", `#!/bin/sh
		[ $CNI_CONTAINERID != refused ] || { echo '{"code": 7, "msg": "bad token hunter2-token"}'; exit 1; }
		exec /opt/cni/bin/host-local`)
	n.WriteFile("/etc/cni/net.d/kubeconfig", "token: hunter2-kubeconfig")
	n.WriteFile("/etc/cni/net.d/20-broken.conf", `{"password": "hunter2-broken"`)
	n.Sh("chmod +x /opt/cni/bin/vault")
	p := newPod(n, "a", 8080)
	p.Call.Args += ";PASSWORD=hunter2-argument"
	n.Add(n.Network, p.Call)
	if _, err := n.Chain("ADD", n.Network, newPod(n, "refused").Call); err == nil {
		t.Fatal("the plugin did not refuse")
	}

	runCleat(n, 1, "doctor --bundle /run/report.tgz", "Wrote /run/report.tgz")
	expect.Contains(t, n.Sh("tar tzf /run/report.tgz"), "doctor.json", "events.json", "records/", "configuration/10-web.conflist", "host/nftables.txt")
	expect.Contains(t, n.Sh("tar xzOf /run/report.tgz"), "!hunter2", "!90817263", "failed with: (withheld)", "10.89.0.0/28", "pod-a", "apiToken")
	expect.Contains(t, n.Sh("echo {} | %s/cleat query events", n.BinDir), "!hunter2", "failed with: (withheld)")
	runCleat(n, 1, "doctor --bundle=/run/report.tgz", "file exists")
	runScript(n, 0, "cd /run; ! /opt/cni/bin/cleat doctor --bundle; gzip -t cleat-report-2*.tar.gz")
}
