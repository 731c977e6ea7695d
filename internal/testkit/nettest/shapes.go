package nettest

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"
)

// Shape is what a living container has done with its eth0 since ADD.
type Shape string

// The shapes. A guest is a namespace behind the interface, which stands for a virtual machine.
const (
	Plain   Shape = "plain"
	Down    Shape = "down"
	Flushed Shape = "flushed"
	Renamed Shape = "renamed"
	// Unpinned has lost its namespace's path.
	Unpinned Shape = "unpinned"
	// Moved has its interface in another namespace, and so has Outlived, whose first namespace has ended.
	Moved    Shape = "moved"
	Outlived Shape = "outlived"
	// OneToGuest has handed its first address to a guest, and AllToGuest every one.
	OneToGuest Shape = "one-to-guest"
	AllToGuest Shape = "all-to-guest"
)

// Shapes lists every Shape.
var Shapes = []Shape{Plain, Down, Flushed, Renamed, Unpinned, Moved, Outlived, OneToGuest, AllToGuest}

// Silent reports whether a container of this shape passes no traffic.
func (s Shape) Silent() bool { return s == Down || s == Flushed }

// Shaped is an attached container in a shape.
type Shaped struct {
	Shape Shape
	// Spaces are the container's living namespaces.
	Spaces []*Container
	// Users has the namespace that uses each address of the result.
	Users map[netip.Addr]*Container

	result Result
}

// Reshape gives a shape to a container, whose ADD gave result. Each new namespace
// answers on port 80 under the container's ID.
func (h *Host) Reshape(c *Container, result Result, shape Shape) *Shaped {
	h.t.Helper()
	s := &Shaped{Shape: shape, Spaces: []*Container{c}, Users: map[netip.Addr]*Container{}, result: result}
	for _, ip := range result.IPs {
		s.Users[ip.Address.Addr()] = c
	}
	// second makes a namespace that is to use the first count addresses.
	second := func(count int) *Container {
		other := h.NewContainer(c.ID + "-second")
		other.SkipDAD()
		other.Serve(c.ID, 80)
		for _, ip := range result.IPs[:count] {
			s.Users[ip.Address.Addr()] = other
		}
		s.Spaces = append(s.Spaces, other)
		return other
	}
	switch shape {
	case Plain:
	case Down, Flushed:
		s.silence()
	case Renamed:
		s.configure(c, "wan0", "link set eth0 down", "link set eth0 name wan0")
	case Unpinned:
		c.Unpin()
	case Moved, Outlived:
		other := second(len(result.IPs))
		c.ip("link set eth0 netns " + other.ID)
		if s.configure(other, "eth0"); shape == Outlived {
			h.LetGo(c)()
			s.Spaces = s.Spaces[1:]
		}
	case OneToGuest:
		guest := second(1)
		c.ip(fmt.Sprintf("addr del %s dev eth0", result.IPs[0].Address), "link add link eth0 name tap0 netns "+guest.ID+" type macvlan")
		s.configure(guest, "tap0")
	case AllToGuest:
		guest := second(len(result.IPs))
		// A port in hairpin mode sends the guest's own frames back, from which this bridge must not learn.
		c.ip("addr flush dev eth0 scope global", "link add k6t up type bridge", "addr add 169.254.75.10/32 dev k6t",
			"link set eth0 master k6t", "link set eth0 type bridge_slave learning off",
			"link add tap0 master k6t up type veth peer eth0 netns "+guest.ID)
		s.configure(guest, "eth0")
	default:
		h.t.Fatalf("unknown shape %q", shape)
	}
	if len(s.Spaces) > 1 {
		// The host may remember the interface's hardware address for what a guest has now.
		for addr := range s.Users {
			h.ip(fmt.Sprint("neigh flush to ", addr))
		}
	}
	return s
}

// Wake makes a silent container plain again.
func (s *Shaped) Wake() {
	s.configure(s.Spaces[0], "eth0")
	s.Shape = Plain
}

// Awake runs fn while the container can pass traffic.
func (s *Shaped) Awake(fn func()) {
	if shape := s.Shape; shape.Silent() {
		s.Wake()
		defer func() { s.Shape = shape; s.silence() }()
	}
	fn()
}

func (s *Shaped) silence() {
	// A connection that could not finish closing would keep the namespace alive.
	c := s.Spaces[0]
	var open string
	if !poll(30*time.Second, func() bool { open = c.Sh("ss -Htn state connected exclude time-wait"); return open == "" }) {
		c.t.Fatalf("timed out waiting for the end of the connections of %s:\n%s", c.ID, open)
	}
	s.Spaces[0].ip(map[Shape]string{Down: "link set eth0 down", Flushed: "addr flush dev eth0 scope global"}[s.Shape])
}

// configure runs some commands of ip, brings a link up, and gives it the addresses that its namespace uses.
func (s *Shaped) configure(c *Container, link string, first ...string) {
	c.t.Helper()
	commands := append(slices.Clone(first), fmt.Sprintf("link set %s up", link))
	for _, ip := range s.result.IPs {
		if s.Users[ip.Address.Addr()] == c {
			flags := "noprefixroute"
			if ip.Address.Addr().Is6() {
				flags += " nodad"
			}
			commands = append(commands, fmt.Sprintf("addr replace %s dev %s %s", ip.Address, link, flags),
				fmt.Sprintf("route replace default via %s dev %s onlink", ip.Gateway, link))
		}
	}
	c.ip(commands...)
}

func (n *Namespace) ip(commands ...string) {
	n.t.Helper()
	n.Must(func() error {
		_, err := output(strings.Join(commands, "\n")+"\n", "ip", "-batch", "-")
		return err
	})
}

// SkipDAD makes IPv6 addresses usable at once on the links that come later, which saves the reference plugins a second.
func (n *Namespace) SkipDAD() {
	n.t.Helper()
	n.Must(func() error { return skipDAD("default") })
}
