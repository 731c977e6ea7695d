package doctor

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
)

// listener is a listening socket on the host.
type listener struct {
	protocol ledger.Protocol
	address  netip.AddrPort
	// dualStack is set for a socket on the IPv6 wildcard address that also accepts IPv4.
	dualStack bool
	inode     uint32
}

// portReservers are the programs that bind a published port only to keep others from using it. nerdctl runs sleep for
// that.
var portReservers = []string{"conmon", "conmonrs", "crio", "podman", "kubelet", "rootlessport", "sleep"}

// listeners reports the host's services that lose their clients to a published port.
func (d *doctor) listeners() {
	const topic = "ports"
	sockets, owners := sync.OnceValues(listListeners), sync.OnceValue(socketOwners)
	for _, item := range slices.Concat(d.living, d.referenceItems) {
		if len(item.Ports) == 0 {
			continue
		}
		all, err := sockets()
		if d.failed(topic, err) {
			return
		}
		c := container{Record: cmp.Or(item.Record, new(ledger.Record)), ports: item.Ports}
		for _, socket := range all {
			i := slices.IndexFunc(item.Ports, socket.shadowedBy)
			if i < 0 {
				continue
			}
			owner, known := owners()[socket.inode]
			if slices.Contains(portReservers, owner.name) {
				continue
			}
			level, who := Problem, fmt.Sprintf("%s (PID %s)", owner.name, owner.pid)
			if !known {
				level, who = Note, "a program that cannot be seen from here"
			}
			// These cases are only notes. A port that is restricted to some clients may share its number with a service
			// on purpose, and a UDP client's socket may happen to fall in a range.
			mapping := item.Ports[i]
			if len(mapping.Sources) > 0 || mapping.IsRange() && socket.protocol == ledger.UDP ||
				slices.ContainsFunc(c.Addresses(), func(p netip.Prefix) bool { return conditional(c.published(p.Addr())) }) {
				level = Note
			}
			d.add(level, topic, "publish another port or on another address, or move the host's service",
				"%s listens on %s/%s, but its clients go to %s, which publishes %s",
				who, socket.address, socket.protocol, item, mapping)
		}
	}
}

// shadowedBy reports whether a mapping takes packets that the socket would get.
func (l listener) shadowedBy(mapping ledger.Mapping) bool {
	addr := l.address.Addr().Unmap()
	if l.dualStack && mapping.HostIP.Is4() {
		addr = netip.IPv4Unspecified()
	}
	// Nothing that is sent to ::1 is translated.
	return addr != netip.IPv6Loopback() &&
		mapping.Span().Overlaps(ledger.Span{Protocol: l.protocol, HostIP: addr, First: l.address.Port(), Last: l.address.Port()})
}

// The layout of struct inet_diag_req_v2 and struct inet_diag_msg, and the states of a socket that waits for anybody.
const (
	diagRequestSize, diagAnswerSize  = 56, 72
	diagPort, diagAddress, diagInode = 4, 8, 68
	diagV6Only                       = 11
	tcpListen, udpUnconnected        = 10, 7
)

// listListeners returns the host's listening TCP sockets and unconnected UDP sockets. It has the kernel filter them,
// because the netlink library would list every connection of a busy host.
func listListeners() (listeners []listener, _ error) {
	for _, protocol := range []ledger.Protocol{ledger.TCP, ledger.UDP} {
		for _, family := range kernel.Families {
			query, state := make([]byte, diagRequestSize), udpUnconnected
			if protocol == ledger.TCP {
				state = tcpListen
			}
			query[0], query[1] = byte(family), protocol.Number()
			binary.NativeEndian.PutUint32(query[4:], 1<<state)
			request := nl.NewNetlinkRequest(nl.SOCK_DIAG_BY_FAMILY, unix.NLM_F_DUMP)
			request.AddRawData(query)
			answers, err := kernel.Dump(func() ([][]byte, error) {
				return request.Execute(unix.NETLINK_INET_DIAG, nl.SOCK_DIAG_BY_FAMILY)
			})
			if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.EPROTONOSUPPORT) {
				continue // The kernel was built without that listing.
			} else if err != nil {
				return nil, fmt.Errorf("list the host's %s sockets: %w", protocol, err)
			}
			for _, answer := range answers {
				if len(answer) < diagAnswerSize {
					continue
				}
				addr, _ := netip.AddrFromSlice(answer[diagAddress:][:kernel.Pick(family, 4, 16)])
				v6Only := kernel.Attributes(answer[diagAnswerSize:]).At(diagV6Only)
				listeners = append(listeners, listener{
					protocol: protocol, address: netip.AddrPortFrom(addr, binary.BigEndian.Uint16(answer[diagPort:])),
					dualStack: addr == netip.IPv6Unspecified() && len(v6Only) > 0 && v6Only[0] == 0,
					inode:     binary.NativeEndian.Uint32(answer[diagInode:]),
				})
			}
		}
	}
	return listeners, nil
}

type process struct{ pid, name string }

// socketOwners maps each socket's inode to a process that has it open. It ignores errors, because processes come and go
// during the scan.
func socketOwners() map[uint32]process {
	owners := map[uint32]process{}
	dirs, _ := filepath.Glob("/proc/[0-9]*")
	for _, dir := range dirs {
		name, _ := os.ReadFile(dir + "/comm")
		files, _ := os.ReadDir(dir + "/fd")
		for _, file := range files {
			target, _ := os.Readlink(dir + "/fd/" + file.Name())
			number, isSocket := strings.CutPrefix(target, "socket:[")
			if inode, err := strconv.ParseUint(strings.TrimSuffix(number, "]"), 10, 32); isSocket && err == nil {
				owners[uint32(inode)] = process{filepath.Base(dir), strings.TrimSpace(string(name))}
			}
		}
	}
	return owners
}
