package runtimes

import (
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// Neither Debian nor conda-forge has nerdctl, so these tests make its calls themselves.

// nerdctlNetwork has the plugins of `nerdctl network create -o icc=false`, run by a user. It
// asks for isolation only if the firewall plugin's banner has a semantic version of 1.7.1 or later.
func nerdctlNetwork(h *host) []string {
	policy, version := "same-bridge", make([]int, 3)
	banner := regexp.MustCompile(`(?m)^CNI firewall plugin v\d+\.\d+\.\d+(\+[0-9A-Za-z-]+(\.[0-9A-Za-z-]+)*)?$`).FindString(h.Sh("/opt/cni/bin/firewall 2>&1"))
	_, err := fmt.Sscanf(banner, "CNI firewall plugin v%d.%d.%d", &version[0], &version[1], &version[2])
	if err == nil && slices.Compare(version, []int{1, 7, 1}) >= 0 {
		policy = "isolated"
	}
	return []string{
		`"type":"bridge","bridge":"br-web","isGateway":true,"ipMasq":true,"hairpinMode":true,
		"ipam":{"type":"host-local","ranges":[[{"subnet":"10.4.1.0/24","gateway":"10.4.1.1"}]],"routes":[{"dst":"0.0.0.0/0"}]}`,
		`"type":"portmap"`,
		`"type":"firewall","backend":"iptables","ingressPolicy":"` + policy + `"`,
		`"type":"tuning"`,
	}
}

// rootlessKit makes a user's namespaces as that program does: all in one step, and with
// a /run of links into a copy of the machine's.
const rootlessKit = `mount --rbind /run /opt/home/run; mount -t tmpfs tmpfs /run
	mkdir /run/.ro1234; mount --move /opt/home/run /run/.ro1234
	for file in /run/.ro1234/*; do [ -e "/run/${file##*/}" ] || ln -s "${file#/run/}" /run; done
	rm -f /run/netns /run/xtables.lock; mount -t tmpfs tmpfs /var/lib
	ip link set lo up; for id in a b; do ip netns add $id; done
	echo ready; exec sleep infinity`

func TestRootlessNerdctl(t *testing.T) {
	t.Parallel()
	for name, setup := range map[string]string{
		"iptables-nft":    "",
		"iptables-legacy": "iptables-legacy -A INPUT -p tcp --dport 9 -j DROP",
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			h := newHost(t)
			// Root's agent has made its directory.
			h.Sh("install -d -m 700 /run/cleat; install -d -o 54321 /opt/home /opt/home/run")
			kit := h.Start([]string{"PATH=/usr/sbin:/usr/bin:/sbin:/bin"}, "setpriv", "--reuid=54321", "--regid=54321", "--clear-groups",
				"unshare", "--map-root-user", "--net", "--mount", "sh", "-ec", rootlessKit)
			nettest.Eventually(t, "the user's namespaces", func() bool { return kit.Ended() || strings.Contains(kit.Log(), "ready") })
			if kit.Ended() {
				t.Fatalf("make the user's namespaces: %s", kit.Log())
			}
			h.enter = fmt.Sprintf("nsenter -t %d --user --mount --net", kit.PID())
			h.inspect(setup)

			plugins := nerdctlNetwork(h)
			call := func(verb, id, keys string, port int, prev string) string {
				var kind struct{ Type string }
				config := fmt.Sprintf(`{"cniVersion":"1.0.0","name":"web",%s,"prevResult":%s,
					"runtimeConfig":{"portMappings":[{"HostPort":%d,"ContainerPort":80,"Protocol":"tcp","HostIP":"0.0.0.0"}]}}`, keys, prev, port)
				if err := json.Unmarshal([]byte(config), &kind); err != nil {
					t.Fatal(err)
				}
				return h.inspect(fmt.Sprintf(`echo '%s' | CNI_COMMAND=%s CNI_CONTAINERID=%s CNI_NETNS=/run/netns/%[3]s CNI_IFNAME=eth0 CNI_PATH=/opt/cni/bin /opt/cni/bin/%s`,
					config, verb, id, kind.Type))
			}
			containers := map[string]*nettest.Namespace{}
			for i, id := range []string{"a", "b"} {
				result := "null"
				for _, keys := range plugins {
					result = call("ADD", id, keys, hostPort+i, result)
				}
				containers[id] = nettest.OpenNamespace(t, fmt.Sprintf("/proc/%d/root/run/netns/%s", kit.PID(), id))
				containers[id].Serve(id, 80)
			}
			// RootlessKit hands a published port's connections to its namespace's 127.0.0.1.
			inside := nettest.OpenNamespace(t, fmt.Sprintf("/proc/%d/ns/net", kit.PID()))
			inside.Reaches("a", "127.0.0.1", hostPort)
			inside.Reaches("b", "127.0.0.1", hostPort+1)
			containers["a"].CannotReach("10.4.1.3", 80)
			containers["a"].CannotReach("10.4.1.1", hostPort+1)
			h.inspect("ip -n a route add 10.4.1.3 via 10.4.1.1; ip -n b route add 10.4.1.2 via 10.4.1.1")
			containers["a"].CannotReach("10.4.1.3", 80)

			for i, id := range []string{"a", "b"} {
				for j := range plugins {
					call("DEL", id, plugins[len(plugins)-1-j], hostPort+i, "null")
				}
			}
			h.seen = []string{"10.4.1.2", "10.4.1.3"}
			h.holdsOnly()
			h.same("Cleat's rules", "", h.inspect("{ nft list ruleset; for table in filter mangle nat; do iptables-legacy -t $table -S; done; } | sed -n '/cleat/Ip'"))
			h.same("root's directory", "", h.Sh("ls /run/cleat"))
		})
	}
}
