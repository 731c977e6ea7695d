package plugins

import (
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// canonical returns JSON with its keys sorted and no white space.
func canonical(t *testing.T, data []byte) string {
	t.Helper()
	var value any
	if err := json.Unmarshal(data, &value); err != nil {
		t.Fatalf("%q: %v", data, err)
	}
	text, _ := json.Marshal(value)
	return string(text)
}

func field(t *testing.T, data []byte, name string) string {
	t.Helper()
	var fields map[string]json.RawMessage
	if err := json.Unmarshal(data, &fields); err != nil {
		t.Fatalf("%q: %v", data, err)
	}
	return canonical(t, fields[name])
}

func TestResultShapes(t *testing.T) {
	t.Parallel()
	const (
		byFamily = `"ip4":{"ip":"10.1.0.2/24","gateway":"10.1.0.1","routes":[{"dst":"0.0.0.0/0","gw":"10.1.0.1"}]},
			"ip6":{"ip":"fd01::2/64","gateway":"fd01::1","routes":[{"dst":"::/0","gw":"fd01::1"}]},"dns":{}`
		links = `"interfaces":[{"name":"cni0","mac":"BRIDGE"},{"name":"PORT","mac":"MARK"},{"name":"eth0","mac":"INNER","sandbox":"/run/netns/c1"}],
			"routes":[{"dst":"0.0.0.0/0","gw":"10.1.0.1"},{"dst":"::/0","gw":"fd01::1"}],`
		labelled = links + `"dns":{},"ips":[{"version":"4","interface":2,"address":"10.1.0.2/24","gateway":"10.1.0.1"},
			{"version":"6","interface":2,"address":"fd01::2/64","gateway":"fd01::1"}]`
		current = links + `"ips":[{"interface":2,"address":"10.1.0.2/24","gateway":"10.1.0.1"},{"interface":2,"address":"fd01::2/64","gateway":"fd01::1"}]`
	)
	for version, shape := range map[string]string{
		"": byFamily, "0.1.0": byFamily, "0.2.0": byFamily, "0.3.0": labelled, "0.3.1": labelled, "0.4.0": labelled, "1.0.0": current, "1.1.0": current,
	} {
		t.Run("version "+version, func(t *testing.T) {
			h, c := newHost(t)
			// Every plugin after the first must pass the result on as it is.
			conf := chainAt(version, plugin("bridge", defaultGateway, dualStack), plugin("portmap"), plugin("bandwidth", `"ingressRate":80000000`),
				plugin("firewall"), plugin("tuning", `"mtu":1400`), plugin("loopback"))
			added := h.Add(conf, c.Call().Publish(8080))
			const mac = "ip -brief link show %s | awk '{print $3}'"
			shape := strings.NewReplacer("BRIDGE", h.Sh(mac, "cni0"), "PORT", h.Sh("echo %s", port), "MARK", h.Sh(mac, port), "INNER", c.Sh(mac, "eth0")).Replace(shape)
			label := max(version, "0.1.0")
			expect.Equal(t, "the result", canonical(t, added.Raw), canonical(t, fmt.Appendf(nil, `{"cniVersion":%q,%s}`, label, shape)))
			c.Serve("c1", 80)
			h.Reaches("c1", "10.1.0.1", 8080)
			if err := check(h, conf, c.Call().Publish(8080), added); label < "0.4.0" {
				expect.Refused(t, err, 1, "CHECK")
			} else if err != nil {
				t.Error(err)
			}
			h.Del(conf, c.Call())
			wantNoAttachments(t, h)
		})
	}
}

const supported = `["0.1.0","0.2.0","0.3.0","0.3.1","0.4.0","1.0.0","1.1.0"]`

func TestVersion(t *testing.T) {
	h, _ := newHost(t)
	for _, kind := range allTypes {
		for stdin, want := range map[string]string{`{"cniVersion":"0.4.0"}`: "0.4.0", `{"cniVersion":"9.0.0"}`: "1.1.0", "": "1.1.0", "junk": "1.1.0"} {
			out, err := h.Exec(kind, "VERSION", []byte(stdin), nettest.Call{Netns: "dummy", IfName: "dummy"})
			if err != nil {
				t.Fatal(err)
			}
			expect.Equal(t, kind, canonical(t, out), fmt.Sprintf(`{"cniVersion":%q,"supportedVersions":%s}`, want, supported))
		}
	}
	facts{"find /var/lib /run/cleat -mindepth 1 2>/dev/null || true": "^$"}.holdIn(t, h.Namespace)
}

func TestVersionDoesNotWaitForATerminal(t *testing.T) {
	h, _ := newHost(t)
	terminal, err := os.OpenFile("/dev/ptmx", os.O_RDWR, 0)
	if err != nil {
		t.Fatal(err)
	}
	defer terminal.Close()
	cmd := h.Command("bridge", "VERSION", nil, nettest.Call{})
	cmd.Path, cmd.Args, cmd.Stdin = "/usr/bin/timeout", []string{"timeout", "30", cmd.Path}, terminal
	h.Must(cmd.Run)
}

func TestNoCommand(t *testing.T) {
	h, _ := newHost(t)
	for _, kind := range allTypes {
		// Under its own name, the program is then the operator's command.
		if kind != "cleat" {
			facts{
				h.BinDir + "/" + kind + " 2>&1 >/dev/null": "^CNI " + kind + ` plugin v\d+\.\d+\.\d+\+cleat[.\d]*\nCNI protocol versions supported: 0.1.0, 0.2.0, .*, 1.1.0\nCleat \S+ \(commit \S+\)$`,
				h.BinDir + "/" + kind + " 2>/dev/null":     "^$",
			}.holdIn(t, h.Namespace)
		}
	}
}

func TestErrorShape(t *testing.T) {
	h, _ := newHost(t)
	out := h.Sh(`echo '{"cniVersion":"0.4.0","name":"net"}' | CNI_COMMAND=ADD %s/bridge || echo "exit $?"`, h.BinDir)
	answer, exit, _ := strings.Cut(out, "\n")
	expect.Equal(t, "the answer", []string{field(t, []byte(answer), "cniVersion"), field(t, []byte(answer), "code"), exit}, []string{`"0.4.0"`, "4", "exit 1"})
}

func TestConfigurationAsUsersSaveIt(t *testing.T) {
	h, c := newHost(t)
	const conf = `{
	"cniVersion": "1.0.0", "name": "net", "type": "bridge", "isDefaultGateway": true,
	"ipam": {"type": "host-local", "ranges": [[{"subnet": "fd01::/64", "rangeStart": "fd01::a"}]]}
}
`
	capitals := strings.NewReplacer("cniVersion", "CNIVersion", "name", "Name", `"type`, `"Type`, "isDefaultGateway", "isdefaultgateway",
		"ipam", "IPAM", "ranges", "Ranges", "subnet", "SUBNET", "rangeStart", "RangeStart", "fd01", "FD01")
	for name, text := range map[string]string{"byte-order mark": "\ufeff" + conf, "CRLF": strings.ReplaceAll(conf, "\n", "\r\n"), "letter case": capitals.Replace(conf)} {
		h.Sh("rm -f %s/last_reserved_ip.0", store)
		for _, verb := range []string{"ADD", "DEL"} {
			if _, err := h.Exec("bridge", verb, []byte(text), c.Call()); err != nil {
				t.Fatalf("%s: %s: %v", name, verb, err)
			} else if verb == "ADD" {
				facts{"ip addr show eth0": "fd01::a/64", "ip -6 route": "default via fd01::1"}.holdIn(t, c.Namespace)
			}
		}
		wantNoAttachments(t, h)
	}
}

func TestArgsAsRuntimesSendThem(t *testing.T) {
	h, c := newHost(t)
	for _, args := range []string{
		"K8S_POD_NAME=web;IP=10.1.0.9;IgnoreUnknown=1",
		"IgnoreUnknown=TRUE;TOKEN=YQ==;bare;IP=10.1.0.9;",
		"IP=10.1.0.8;MAC=02:00:00:00:00:01;GATEWAY=10.1.0.1;IP=10.1.0.9",
	} {
		expect.Equal(t, args, h.Add(tuned(), with(c, args, "")).Addr(0), "10.1.0.9")
		h.Del(tuned(), with(c, args, ""))
	}
}

func TestHostNamespaceNeedsTheOverride(t *testing.T) {
	h, _ := newHost(t)
	call := nettest.Call{ID: "self", Netns: "/proc/self/ns/net", IfName: "inner0"}
	_, err := h.Chain("ADD", bridge(ipv4), call)
	expect.Refused(t, err, 8, "CNI_NETNS_OVERRIDE")
	wantNoAttachments(t, h)
	h.Env = append(h.Env, "CNI_NETNS_OVERRIDE=True")
	h.Add(bridge(ipv4), call)
	facts{"ip addr show inner0": "10.1.0.2/24"}.holdIn(t, h.Namespace)
	h.Del(bridge(ipv4), call)
	wantNoAttachments(t, h)
}

func TestStateCanLiveElsewhere(t *testing.T) {
	h, c := newHost(t)
	h.Env = append(h.Env, "CLEAT_STATE_DIR=/var/lib/state", "CLEAT_RUN_DIR=/run/volatile")
	h.Add(bridge(ipv4), c.Call())
	facts{"ls /var/lib/state/attachments": "json", "ls /var/lib/cni": "^networks$", "ls /run": "^netns\nvolatile$"}.holdIn(t, h.Namespace)
}
