package plugins

import (
	"fmt"
	"strings"
	"testing"
)

func TestInputAtTheLimitsWorks(t *testing.T) {
	h, c := newHost(t)
	conf := chain(plugin("bridge", defaultGateway, `"ipMasq":true,"bridge":"fifteen-bytes-x"`, ipam(`"ranges":[[`+repeat(1024, `{"subnet":"10.%d.%d.0/24"}`)+"]]"),
		`"padding":"`+strings.Repeat("x", 4<<20-64<<10)+`"`), plugin("portmap"))
	// The padding leaves the bridge no room for the mappings.
	conf = strings.Replace(conf, `"capabilities":{"portMappings":true,`, `"capabilities":{`, 1)
	conf = strings.Replace(conf, `"name":"net"`, fmt.Sprintf(`"name":%q`, strings.Repeat("n", 255)), 1)
	ports := make([]int, 16384)
	for i := range ports {
		ports[i] = 1000 + i
	}
	call := as(strings.Repeat("a", 1024), c.Call().Publish(ports...))
	call.IfName = "fifteen-bytes-y"
	addChecked(t, h, conf, call)
	c.Serve("c1", 80)
	for _, number := range []int{ports[0], ports[8000], ports[16383]} {
		h.Reaches("c1", "10.0.0.1", number)
	}
	h.Del(conf, call)
	wantNoAttachments(t, h)
}

// An interface name and CNI_ARGS may hold nearly anything, and none of it may reach a rule or a path.
func TestHostileTextStaysText(t *testing.T) {
	t.Parallel()
	for _, backend := range []string{"nftables", "iptables"} {
		t.Run(backend, func(t *testing.T) {
			h, c := newHost(t)
			conf := chain(plugin("cleat", `"subnets":["10.1.0.0/24"],"backend":"`+backend+`"`), plugin("tuning", `"sysctl":{"net.ipv4.conf.IFNAME.arp_filter":"1"}`))
			call := c.Call().Publish(8080)
			call.IfName = `"';$(EVIL)\{#*`
			call.Args = "IgnoreUnknown=1;K8S_POD_NAMESPACE=../../EVIL;K8S_POD_NAME=EVIL\" -j ACCEPT\nCOMMIT\x1b[2J;K8S_POD_UID=`EVIL`%s"
			addChecked(t, h, conf, call)
			c.Serve("c1", 80)
			h.Reaches("c1", "10.1.0.1", 8080)
			if state := strings.Join(h.Snapshot(), "\n") + h.Sh("iptables-save; find /run /var/lib"); strings.Contains(state, "EVIL") {
				t.Errorf("a rule or a path has the user's text:\n%s", state)
			}
			for _, command := range []string{"ps", "events"} {
				if out := h.Cleat(command); strings.Contains(out, "\x1b") || strings.Contains(out, "\nCOMMIT") {
					t.Errorf("cleat %s prints control characters: %q", command, out)
				}
			}
			h.Del(conf, call)
			wantNoAttachments(t, h)
		})
	}
}
