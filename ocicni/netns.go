package ocicni

import (
	"slices"
	"strings"
)

// evidence says whether a namespace is the one that an entry was made in.
type evidence int

const (
	unknown evidence = iota
	same
	different
)

// netnsFor returns the CNI_NETNS for a DEL: the path given if it may be the
// attachment's namespace, else the path recorded if it surely is, else none.
// Plugins trust the path, and delete whatever interface of that name it leads to.
func (d *driver) netnsFor(e *entry, given string) string {
	if d.mayBelong(e, given) {
		return given
	}
	// Many plugins leave the interface and its masquerade rules unless they get a namespace.
	if s, err := openSandbox(e.Netns); err == nil {
		defer s.Close()
		if e.madeIn(s) == same {
			return e.Netns
		}
	}
	return ""
}

func (d *driver) mayBelong(e *entry, path string) bool {
	s, err := openSandbox(path)
	if err != nil {
		return false
	}
	defer s.Close()
	if verdict := e.madeIn(s); verdict != unknown {
		return verdict == same
	}
	// Process IDs come round again, at once after a reboot.
	if s.isHost() || strings.HasPrefix(path, "/proc/") {
		return false
	}
	others, err := d.cache.read("")
	return err == nil && !slices.ContainsFunc(others, func(other *entry) bool {
		return other.file != e.file && other.IfName == e.IfName && other.madeIn(s) == same
	})
}

func (e *entry) madeIn(s *sandbox) evidence {
	if e.Origin != nil {
		if !e.Origin.Namespace.matches(s.identity) {
			return different
		} else if e.Origin.Namespace.Cookie != 0 {
			return same
		}
	}
	// libcni records no identity, and before Linux 5.14 there is only the inode, which is reused.
	mac := e.mac()
	if mac == "" {
		return unknown
	}
	switch link, _ := s.link(e.IfName); {
	case link == nil:
		return unknown
	case strings.EqualFold(link.Attrs().HardwareAddr.String(), mac):
		return same
	}
	return different
}
