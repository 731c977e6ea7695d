package hosts

import (
	"fmt"
	"regexp"
	"strings"
	"time"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func (h *host) check(when string) {
	h.t.Helper()
	h.t.Log("checking", when)
	if h.shape.check != nil {
		h.shape.check(h)
	}
	h.checkContainers()
	h.checkItself()
	h.checkDoctor()
}

// reaches waits for an answer, since the agent may still be healing. Another server's answer is a fault at once.
func (h *host) reaches(from *nettest.Namespace, who, name, address string, port int) {
	h.t.Helper()
	deadline := time.Now().Add(nettest.Scaled(30 * time.Second))
	for {
		reply, err := from.Fetch("tcp", address, port, 300*time.Millisecond)
		switch {
		case err == nil && reply.Name == name:
			return
		case err == nil:
			h.t.Fatalf("%s got an answer from %s at %s port %d, want %s", who, reply.Name, address, port, name)
		case time.Now().After(deadline):
			h.t.Fatalf("%s cannot reach %s: %v\n%s\n%s", who, name, err, h.Rules(), h.agent.Log())
		}
		time.Sleep(10 * time.Millisecond)
	}
}

func (h *host) leaves(from *nettest.Namespace, who, exit string) {
	h.t.Helper()
	for _, address := range internet {
		h.reaches(from, who, exit, address, 80)
	}
}

func (h *host) checkContainers() {
	h.t.Helper()
	for _, c := range h.containers {
		for _, entrance := range h.entrances {
			for _, address := range entrance.addresses {
				h.reaches(entrance.Namespace, entrance.ID, c.ID, address, c.Ports[0])
			}
		}
		h.leaves(c.Namespace, c.ID, h.exit)
		for i := range c.Result.IPs {
			h.reaches(h.Namespace, "the host", c.ID, c.Result.Addr(i), 80)
			h.reaches(c.Namespace, c.ID, "ssh", c.Result.IPs[i].Gateway.String(), ssh)
		}
		h.reaches(h.Namespace, "the host", c.ID, "127.0.0.1", c.Ports[0])
		h.reaches(c.Namespace, c.ID, c.ID, nettest.HostV4, c.Ports[0])
	}
}

func (h *host) checkItself() {
	h.t.Helper()
	h.leaves(h.Namespace, "the host", h.exit)
	for _, entrance := range h.entrances {
		for _, address := range entrance.addresses {
			h.reaches(entrance.Namespace, entrance.ID, "ssh", address, ssh)
			if h.shape.closed && !h.flushed {
				entrance.CannotReach(address, private)
			}
		}
	}
}

// checkDoctor requires a quiet doctor, which must also be able to speak: it has to notice a broken container on this host.
func (h *host) checkDoctor() {
	h.t.Helper()
	var findings string
	quiet := func() bool {
		var err error
		findings, err = h.Try(h.BinDir + "/cleat doctor --bin-dir " + h.BinDir)
		return err == nil && !strings.Contains("\n"+findings, "\nnote ")
	}
	for deadline := time.Now().Add(nettest.Scaled(10 * time.Second)); !quiet(); time.Sleep(100 * time.Millisecond) {
		if time.Now().After(deadline) {
			h.t.Fatalf("the doctor finds fault with a host that works:\n%s", findings)
		}
	}
	c := h.containers[0]
	route := c.Sh("ip route show default; ip route del default")
	if quiet() || !strings.Contains(findings, "problem ") {
		h.t.Fatalf("the doctor misses that %s has no default route:\n%s", c.ID, findings)
	}
	c.Sh("ip route add %s", route)
}

func (h *host) awaitNoRuleFor(c *nettest.Pod) {
	h.t.Helper()
	mention := regexp.MustCompile(fmt.Sprintf(`.*\b(%s|%s|%d)\b.*`, regexp.QuoteMeta(c.Result.Addr(0)), c.Result.Addr(1), c.Ports[0]))
	var left []string
	defer func() {
		if len(left) > 0 {
			h.t.Logf("left:\n%s", strings.Join(left, "\n"))
		}
	}()
	nettest.Eventually(h.t, "the end of the rules of "+c.ID, func() bool {
		left = mention.FindAllString(h.Rules(), -1)
		return len(left) == 0
	})
}

// linksAndRoutes omits what an advertisement or a link's carrier changes.
func (h *host) linksAndRoutes() []string {
	h.t.Helper()
	return strings.Split(h.Sh(`ip -oneline link | awk '{sub(/@.*/, "", $2); print "link", $2, $4, $5, ($3 ~ /PROMISC/)}'
		ip -oneline addr show scope global permanent | awk '{print "address", $2, $4}'
		for family in -4 -6; do
			ip $family rule
			ip $family route show table all | sed '/^fe80\|^multicast\|table local\|expires/d; s/ linkdown//'
		done
		tc qdisc show | sed '/noqueue/d'
		grep -H 1 /proc/sys/net/ipv4/conf/*/route_localnet || true`), "\n")
}

// wantNothingLeft ends the containers and uninstalls. The host must go on working.
func (h *host) wantNothingLeft() {
	h.t.Helper()
	h.agent.Stop()
	for _, c := range h.containers {
		h.Del(c.Network, c.Call)
	}
	if left := regexp.MustCompile(`.*\b(10\.89\.\d\.\d+|fd00:89[:\d]*::\d+|9[01]8\d)\b.*`).FindAllString(h.Rules(), -1); len(left) > 0 {
		h.t.Errorf("DEL has left:\n%s", strings.Join(left, "\n"))
	}
	h.Cleat("uninstall --bin-dir /run/none")
	if rules := h.Rules(); strings.Contains(strings.ToLower(rules), "cleat") {
		h.t.Errorf("uninstall has left rules:\n%s", rules)
	}
	if changes := nettest.Diff(h.pristine, h.linksAndRoutes()); len(changes) > 0 {
		h.t.Errorf("uninstall has left the host changed:\n%s", strings.Join(changes, "\n"))
	}
	if h.checkItself(); h.shape.check != nil {
		h.shape.check(h)
	}
}

func (h *host) same(what, got, want string) {
	h.t.Helper()
	if got != want {
		h.t.Fatalf("%s: got %q, want %q", what, got, want)
	}
}
