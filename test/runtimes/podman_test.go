package runtimes

import (
	"slices"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func TestPodmanRun(t *testing.T) {
	p := newPodman(t)
	p.outside.Serve("outside", 80)
	p.do("network create web")
	id := p.run("c1", "--network web"+publish)
	p.outside.Reaches("c1", nettest.HostV4, hostPort)
	p.Reaches("c1", "127.0.0.1", hostPort)
	p.same("hairpin", "c1", p.fetch("c1", nettest.HostV4, hostPort))
	p.same("masquerade", "outside "+nettest.HostV4, p.fetch("c1", nettest.OutsideV4, 80))
	p.holdsOnly(alive("web", id, "10.89.0.2/24").published())

	p.remove("c1")
	p.holdsOnly()
	p.outside.CannotReach(nettest.HostV4, hostPort)
}

func TestPodmanDualStack(t *testing.T) {
	p := newPodman(t)
	p.outside.Serve("outside", 80)
	p.do("network create --subnet 10.89.0.0/24 --subnet fd00:89::/64 web")
	id := p.run("c1", "--network web"+publish)
	p.outside.Reaches("c1", nettest.HostV4, hostPort)
	p.outside.Reaches("c1", nettest.HostV6, hostPort)
	p.same("masquerade", "outside "+nettest.HostV6, p.fetch("c1", nettest.OutsideV6, 80))
	p.holdsOnly(alive("web", id, "10.89.0.2/24", "fd00:89::2/64").published())

	p.remove("c1")
	p.holdsOnly()
}

// The second round needs the address that the first gave back.
func TestPodmanFixedAddresses(t *testing.T) {
	const mac = "02:00:00:00:00:77"
	p := newPodman(t)
	p.do("network create web")
	for _, name := range []string{"c1", "c2"} {
		id := p.run(name, "--network web --ip 10.89.0.77 --mac-address "+mac+publish)
		p.outside.Reaches(name, nettest.HostV4, hostPort)
		p.same("MAC address", mac, p.do("exec %s /bin/busybox cat /sys/class/net/eth0/address", name))
		p.holdsOnly(alive("web", id, "10.89.0.77/24").published())

		p.remove(name)
		p.holdsOnly()
	}
}

// Podman asks each of a container's networks for the same host port.
func TestPodmanTwoNetworks(t *testing.T) {
	p := newPodman(t)
	p.do("network create front")
	p.do("network create back")
	id := p.run("c1", "--network front --network back"+publish)
	p.outside.Reaches("c1", nettest.HostV4, hostPort)
	p.Reaches("c1", "10.89.0.2", 80)
	p.Reaches("c1", "10.89.1.2", 80)

	// Podman attaches in no fixed order, so either may be the port's one holder.
	holder, other := alive("front", id, "10.89.0.2/24"), alive("back", id, "10.89.1.2/24")
	if slices.ContainsFunc(p.attachments(), func(a attachment) bool { return a.Network == "back" && len(a.Ports) > 0 }) {
		holder, other = other, holder
	}
	p.holdsOnly(holder.published(), other)

	p.remove("c1")
	p.holdsOnly()
}

func TestPodmanPortOutlivesOneOfTwoNetworks(t *testing.T) {
	p := newPodman(t)
	p.do("network create front")
	p.do("network create back")
	for _, network := range []string{"front", "back"} {
		p.run("c1", "--network front"+publish)
		p.do("network connect back c1")
		p.do("network disconnect %s c1", network)
		p.outside.Reaches("c1", nettest.HostV4, hostPort)

		p.remove("c1")
		p.holdsOnly()
	}
}

// Podman 4 sends a range as single ports, and knows nothing of sources.
func TestPodmanRangesAndSources(t *testing.T) {
	p := newPodman(t)
	p.do("network create web")
	p.Sh(`sed -i 's|"type": "portmap",|& "portRanges": ["9000-9099"], "allowedSources": ["%s"],|' /etc/cni/net.d/web.conflist`, nettest.OutsideV4)
	p.run("c1", "--network web -p 9000-9099:30-129")
	p.outside.Reaches("c1", nettest.HostV4, 9050)
	p.CannotReach("127.0.0.1", 9050)
	p.same("the mappings", []port{{"tcp", "0.0.0.0", 9000, 30}}, p.attachments()[0].Ports)

	p.remove("c1")
	p.holdsOnly()
}
