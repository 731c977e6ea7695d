package differential

import (
	"cmp"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// observe returns all that an ADD has brought about.
func (h *side) observe() facts {
	seen := maps.Clone(h.outcomes)
	seen.add("result", decodeAll[object](h.t, string(h.call.Prev))[0])
	h.readSysctls(seen, "container", h.container.Namespace, "core/*", "ipv[46]/*", "ipv[46]/conf/*/*")
	h.readSysctls(seen, "host", h.Namespace, "ipv[46]/conf/*/*")
	h.readQueues(seen)
	h.readLeases(seen)
	if h.traffic {
		h.connect(seen)
	}
	return h.withNetworks(seen)
}

// leftovers returns what a failed ADD has left.
func (h *side) leftovers() facts {
	seen := maps.Clone(h.outcomes)
	for _, lease := range h.Leases("net") {
		seen["lease "+lease] = "left"
	}
	for link := range strings.FieldsSeq(h.container.Sh("ls /proc/sys/net/ipv4/conf")) {
		seen["container link "+link] = "left"
	}
	return seen
}

var (
	makesRules  = regexp.MustCompile(`"ipMasq"|"portmap"|"firewall"`)
	usedAddress = regexp.MustCompile(`\b(10\.\d\.0\.|fd0\d::)`)
)

// remains returns what is there after DEL.
func (h *side) remains() facts {
	seen := maps.Clone(h.outcomes)
	h.readLeases(seen)
	if makesRules.MatchString(h.conflist()) && usedAddress.MatchString(h.Sh("nft list ruleset 2>/dev/null")) {
		seen["host rules with the address"] = "some"
	}
	return h.withNetworks(seen)
}

// withNetworks adds links, addresses, routes and rules, and replaces whatever is picked at random with its role.
func (h *side) withNetworks(seen facts) facts {
	roles := h.readNetwork(seen, "host", h.Namespace)
	if h.container != nil {
		roles = append(roles, h.readNetwork(seen, "container", h.container.Namespace)...)
	}
	named, replacer := facts{}, strings.NewReplacer(roles...)
	for name, value := range seen {
		named[replacer.Replace(name)] = replacer.Replace(value)
	}
	return named
}

// The kernel numbers these in the order of events, or counts time in them.
var unstable = regexp.MustCompile(`^(ifindex|link_index|link_netnsid|.*_timer|bridge_id|root_id|designated_.*|id|no|(valid|preferred)_life_time)$`)

// readNetwork returns pairs of a random name or address, and its role.
func (h *side) readNetwork(seen facts, where string, in *nettest.Namespace) (roles []string) {
	lists := decodeAll[[]object](h.t, in.Sh(`ip -d -j addr; for family in 4 6; do printf 'route show table all\nrule\n' | ip -j -$family -batch -; done`))
	links, routes, rules := lists[0], [][]object{lists[1], lists[3]}, [][]object{lists[2], lists[4]}
	// A bridge may have taken its port's MAC address, and the first role counts.
	for _, bridges := range []bool{false, true} {
		for _, link := range links {
			if (kindOf(link) == "bridge") == bridges {
				roles = append(roles, h.readLink(seen, where, link)...)
			}
		}
	}
	for family, version := range []string{"4", "6"} {
		for _, route := range routes[family] {
			route["table"] = cmp.Or(route["table"], "main")
			// Of the routes to one destination, the kernel lists first the one that it uses.
			if first := fmt.Sprint(where, " link of the first route", version, " ", route["table"], " ", route["dst"]); route["dst"] == "default" && seen.get(first) == absent {
				seen[first] = fmt.Sprint(route["dev"])
			}
			if where == "host" {
				delete(route, "flags") // "linkdown" follows a bridge's carrier.
			}
			// The local table and the link-local route only repeat the addresses.
			if route["table"] != "local" && route["dst"] != "fe80::/64" {
				seen.addAs(where+" route"+version, route, "table", "dst", "dev")
			}
		}
		for _, rule := range rules[family] {
			seen.addAs(where+" rule"+version, rule, "priority")
		}
	}
	if strings.Contains(h.conflist(), `"vlan":`) {
		for _, port := range decodeAll[[]object](h.t, in.Sh("bridge -j vlan"))[0] {
			seen.addAs(where+" port", port, "ifname")
		}
	}
	return roles
}

func (h *side) readLink(seen facts, where string, link object) (roles []string) {
	name, role := link["ifname"].(string), h.roleOf(where, link)
	if role != name {
		roles = append(roles, name, role)
	}
	if mac, _ := link["address"].(string); mac != "" && mac != "00:00:00:00:00:00" && !strings.Contains(h.String(), mac) {
		roles = append(roles, mac, fmt.Sprintf("<MAC of %s %s>", where, role))
	}
	for _, address := range link["addr_info"].([]any) {
		address := address.(object)
		if address["scope"] == "link" && address["family"] == "inet6" {
			if where == "host" {
				continue // It comes with a bridge's carrier. The sysctls tell whether a link has IPv6.
			}
			roles = append(roles, address["local"].(string), "<link-local>")
			delete(address, "tentative") // Neither side waits for this one.
		}
		dropUnstable(address)
		seen.addAs(where+" address "+name, address, "local")
	}
	flags := link["flags"].([]any)
	if kindOf(link) == "bridge" {
		// The kernel takes up to a second to notice a bridge's carrier, and may never do so for one that had no port.
		flags = slices.DeleteFunc(flags, func(flag any) bool { return flag == "NO-CARRIER" || flag == "LOWER_UP" })
		delete(link, "operstate")
	}
	link["flags"] = fmt.Sprint(flags)
	delete(link, "addr_info")
	dropUnstable(link)
	seen.addAs(where+" link", link, "ifname")
	return roles
}

func dropUnstable(from object) {
	for key, value := range from {
		if inner, nested := value.(object); nested {
			dropUnstable(inner)
		} else if unstable.MatchString(key) && (key != "id" || from["protocol"] == nil) { // A VLAN's ID stays.
			delete(from, key)
		}
	}
}

func kindOf(link object) any {
	info, _ := link["linkinfo"].(object)
	return info["info_kind"]
}

// roleOf names a link that a plugin named after the attachment, or at random.
func (h *side) roleOf(where string, link object) string {
	name := link["ifname"].(string)
	switch kind := kindOf(link); {
	case where != "host" || name == "uplink" || strings.Contains(h.String(), name) || strings.Contains(name, "."):
		return name
	case kind == "ifb":
		return "<ifb>"
	case kind == "veth" && link["link"] != nil:
		return fmt.Sprintf("<peer of %s>", link["link"])
	case kind == "veth":
		return "<veth>"
	}
	return name
}

// readSysctls reads all that can be read of what the patterns match in /proc/sys/net.
func (h *side) readSysctls(seen facts, where string, in *nettest.Namespace, patterns ...string) {
	const root = "/proc/sys/net/"
	in.Must(func() error {
		value := make([]byte, 4096)
		for _, pattern := range patterns {
			paths, err := filepath.Glob(root + pattern)
			if err != nil {
				return err
			}
			for _, path := range paths {
				// There are a thousand, and os.ReadFile takes three times as many calls.
				fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0)
				if err != nil {
					continue
				}
				if size, err := unix.Read(fd, value); err == nil && !strings.HasSuffix(path, "_key") { // Keys are random.
					seen[where+" sysctl "+strings.TrimPrefix(path, root)] = strings.Join(strings.Fields(string(value[:size])), " ")
				}
				_ = unix.Close(fd)
			}
		}
		return nil
	})
}

func (h *side) readQueues(seen facts) {
	for _, queue := range decodeAll[[]object](h.t, h.Sh("tc -j qdisc"))[0] {
		if queue["kind"] != "noqueue" {
			delete(queue, "refcnt")
			seen.addAs("host qdisc", queue, "dev", "kind")
		}
	}
}

// readLeases reads host-local's files, which either side must be able to take over from the other.
func (h *side) readLeases(seen facts) {
	paths, _ := filepath.Glob(h.Disk + "/cni/networks/*/*")
	elsewhere, _ := filepath.Glob(h.Disk + "/leases/*/*")
	for _, path := range slices.Concat(paths, elsewhere) {
		text, err := os.ReadFile(path)
		if err != nil {
			h.t.Fatal(err)
		}
		seen["file "+strings.TrimPrefix(path, h.Disk)] = fmt.Sprintf("%q", text)
	}
}

// The first addresses that the usual ranges give, and the host port of the usual mappings.
const (
	firstAddress  = "10.1.0.2"
	firstAddress6 = "fd01::2"
	hostPort      = 8080
)

const noAnswer = "no answer"

// connect notes for each path who answers, and which source it sees.
func (h *side) connect(seen facts) {
	type path struct {
		name string
		from *nettest.Namespace
		to   string
		port int
	}
	paths := []path{{"loopback to the port", h.Namespace, "127.0.0.1", hostPort}}
	for _, family := range []struct{ name, container, host, outside string }{
		{"", firstAddress, nettest.HostV4, nettest.OutsideV4}, {"IPv6 ", firstAddress6, nettest.HostV6, nettest.OutsideV6},
	} {
		if strings.Contains(string(h.call.Prev), family.container) {
			paths = append(paths,
				path{family.name + "container to outside", h.container.Namespace, family.outside, 80},
				path{family.name + "container to the port", h.container.Namespace, family.host, hostPort},
				path{family.name + "outside to container", h.outside.Namespace, family.container, 80},
				path{family.name + "outside to the port", h.outside.Namespace, family.host, hostPort},
				path{family.name + "host to the port", h.Namespace, family.host, hostPort})
		}
	}
	// Most of the time goes on answers that never come, so all are asked at once.
	answers := make(chan [2]string)
	for _, p := range paths {
		for _, protocol := range []string{"tcp", "udp"} {
			go func() {
				answer := noAnswer
				if reply, err := p.from.Fetch(protocol, p.to, p.port, 400*time.Millisecond); err == nil {
					answer = reply.Name + " sees " + reply.Peer
				}
				answers <- [2]string{protocol + " " + p.name, answer}
			}()
		}
	}
	for range 2 * len(paths) {
		answer := <-answers
		if seen[answer[0]] = answer[1]; answer[1] != noAnswer {
			h.answers[answer[0]] = answer[1]
		}
	}
	maps.Copy(seen, h.answers)
}
