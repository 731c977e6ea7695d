package iptables

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/base/program"
	"github.com/cleatnet/cleat/internal/host/firewall/model"
)

// Legacy reads iptables-legacy from the kernel. It runs no program, loads no
// module and makes no table. It is for one call: a table is read again only if
// its layout has changed.
type Legacy struct{ seen map[tableState]model.Table }

type tableState struct {
	family kernel.Family
	info   tableInfo
}

// Peek returns the family's tables, by name.
func (l *Legacy) Peek(family kernel.Family) (map[string]model.Table, error) {
	names, hidden, err := legacyNames(family)
	if err != nil {
		return nil, err
	}
	tables := map[string]model.Table{}
	for _, name := range names {
		if tables[name], err = l.fetch(family, name); hidden && (errors.Is(err, unix.ENOENT) || errors.Is(err, unix.EAFNOSUPPORT)) {
			delete(tables, name) // The kernel lacks its module, or the family.
		} else if err != nil {
			return nil, fmt.Errorf("read the %s table %s of iptables-legacy: %w", family, name, err)
		}
	}
	return tables, nil
}

// tableInfo is struct ipt_getinfo of linux/netfilter_ipv4/ip_tables.h, and its IPv6 twin.
type tableInfo struct {
	name                 [32]byte
	validHooks           uint32
	hookEntry, underflow [5]uint32
	entries, size        uint32
}

const (
	getInfo, getEntries = 64, 65
	// The entries follow the table's name and their size, aligned to 8 bytes.
	entriesOffset = 40
	// A match or a target starts with its size and its name.
	extensionHeader = 32
)

var hookNames = [5]string{"PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"}

func (l *Legacy) fetch(family kernel.Family, name string) (model.Table, error) {
	socket, err := unix.Socket(int(family), unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	defer unix.Close(socket)
	state := tableState{family: family}
	copy(state.info.name[:], name)
	for range 100 {
		if err = ask(socket, family, getInfo, unsafe.Pointer(&state.info), uint32(unsafe.Sizeof(state.info))); err != nil ||
			l.seen[state] != nil {
			break
		}
		// EAGAIN: the table changed between the two questions.
		if err = l.read(socket, state); !errors.Is(err, unix.EAGAIN) {
			break
		}
	}
	return l.seen[state], err
}

func (l *Legacy) read(socket int, state tableState) error {
	// A table can take megabytes, which the heap would keep.
	buffer, err := unix.Mmap(-1, 0, entriesOffset+int(state.info.size),
		unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Munmap(buffer) }()
	binary.NativeEndian.PutUint32(buffer[copy(buffer, state.info.name[:]):], state.info.size)
	if err := ask(socket, state.family, getEntries, unsafe.Pointer(&buffer[0]), uint32(len(buffer))); err != nil {
		return err
	}
	if l.seen == nil {
		l.seen = map[tableState]model.Table{}
	}
	l.seen[state] = decode(state.family, state.info, buffer[entriesOffset:])
	return nil
}

func ask(socket int, family kernel.Family, option uintptr, into unsafe.Pointer, size uint32) error {
	level := kernel.Pick[uintptr](family, unix.SOL_IP, unix.SOL_IPV6)
	if _, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(socket), level, option,
		uintptr(into), uintptr(unsafe.Pointer(&size)), 0); errno != 0 {
		return errno
	}
	return nil
}

// entry is a struct ipt_entry or ip6t_entry, which the kernel has validated.
type entry struct {
	offset      int
	conditional bool
	// protocol and limited are set if the protocol and a rate are the only conditions.
	protocol uint8
	limited  bool
	goes     bool
	target   string
	data     []byte
	scope    model.Scope
	marking  model.Marking
	// addresses is the struct ipt_ip or ip6t_ip6, and matches are the extensions after it.
	addresses, matches []byte
}

func cString(raw []byte) string {
	text, _, _ := bytes.Cut(raw, []byte{0})
	return string(text)
}

func splitEntries(family kernel.Family, blob []byte, count uint32) []entry {
	entries := make([]entry, 0, count)
	// The sizes of the address match and of the whole header, and where the header has its offsets.
	addresses, header, offsets := kernel.Pick(family, 84, 133), kernel.Pick(family, 112, 168), kernel.Pick(family, 88, 140)
	// One flag of the address match says -g, which is no condition.
	flags, flagGoto := kernel.Pick(family, 82, 131), kernel.Pick[byte](family, 0x02, 0x04)
	// IPv6 has a flag which says that a protocol is set.
	protocol, flagProtocol := kernel.Pick(family, 80, 128), kernel.Pick[byte](family, 0, 0x01)
	number := func(raw []byte) int { return int(binary.NativeEndian.Uint16(raw)) }
	for offset := 0; offset < len(blob); offset += number(blob[offset+offsets+2:]) {
		raw := blob[offset:]
		target := number(raw[offsets:])
		found := entry{
			offset:      offset,
			conditional: slices.Max(raw[:protocol])|raw[flags]&^(flagGoto|flagProtocol)|slices.Max(raw[flags+1:addresses]) != 0,
			goes:        raw[flags]&flagGoto != 0,
			target:      cString(raw[target+2 : target+extensionHeader-1]),
			data:        raw[target+extensionHeader:],
			addresses:   raw[:addresses],
			matches:     raw[header:target],
		}
		found.scope = scopeOf(family, raw[:addresses])
		found.marking = model.TargetMarking(found.target, uint32(raw[target+extensionHeader-1]), found.data)
		found.marking.In = found.scope.In
		for name, info := range found.eachMatch {
			found.conditional = found.conditional || name != "comment" && name != "limit"
			found.limited = found.limited || name == "limit"
			found.scope.Narrow(name, info)
		}
		if !found.scope.Wide {
			found.scope = model.Scope{}
		}
		if !found.conditional {
			found.protocol = uint8(number(raw[protocol:]))
		}
		found.limited = found.limited && !found.conditional
		found.conditional = found.conditional || found.limited || slices.Max(raw[protocol:flags])|raw[flags]&flagProtocol != 0
		entries = append(entries, found)
	}
	return entries
}

// eachMatch yields the name and the data of each match.
func (e entry) eachMatch(yield func(name string, info []byte) bool) {
	for rest := e.matches; len(rest) > 0; {
		size := binary.NativeEndian.Uint16(rest)
		if !yield(cString(rest[2:extensionHeader-1]), rest[extensionHeader:size]) {
			return
		}
		rest = rest[size:]
	}
}

// selector reads the addresses, the protocol and the ports too.
func (e entry) selector(family kernel.Family) model.Selector {
	const invertsSource, invertsProtocol = 0x08, 0x40
	size := kernel.Pick(family, 4, 16)
	scope := scopeOf(family, e.addresses)
	s := model.Selector{Scope: model.Scope{Source: len(scope.In) > 0, Out: scope.Out, ExceptOut: scope.ExceptOut}}
	s.Wide = e.addresses[len(e.addresses)-1]&(invertsSource|invertsProtocol) == 0
	prefixes := func(at int) []netip.Prefix {
		ones, bits := net.IPMask(e.addresses[at+2*size:][:size]).Size()
		if s.Wide = s.Wide && bits > 0; ones == 0 {
			return nil
		}
		addr, _ := netip.AddrFromSlice(e.addresses[at:][:size])
		return []netip.Prefix{netip.PrefixFrom(addr, ones)}
	}
	from, to := prefixes(0), prefixes(size)
	if s.From, s.To = from, to; scope.ExceptTo {
		s.To, s.NotTo = nil, to
	}
	if protocol := binary.NativeEndian.Uint16(e.addresses[4*size+4*unix.IFNAMSIZ:]); protocol != 0 {
		s.Protocols = []uint8{uint8(protocol)}
	}
	for name, info := range e.eachMatch {
		s.Narrow(name, info)
	}
	return s
}

// scopeOf reads a struct ipt_ip or ip6t_ip6. It has the source, the destination, a mask for each,
// the two links, a mask for each, and the protocol. Its last byte says which matches are inverted.
func scopeOf(family kernel.Family, raw []byte) model.Scope {
	const invertsIn, invertsOut, invertsDestination = 0x01, 0x02, 0x10
	size := kernel.Pick(family, 4, 16)
	links, inverts := raw[4*size:], raw[len(raw)-1]
	link := func(at int) []string {
		name := cString(links[at:][:unix.IFNAMSIZ])
		if start, wild := strings.CutSuffix(name, "+"); wild {
			name = start + "*"
		}
		return strings.Fields(name)
	}
	scope := model.Scope{In: link(0), Out: link(unix.IFNAMSIZ),
		ExceptOut: inverts&invertsOut != 0, ExceptTo: inverts&invertsDestination != 0}
	anyDestination, anyProtocol := slices.Max(raw[3*size:4*size]) == 0, slices.Max(links[4*unix.IFNAMSIZ:][:2]) == 0
	scope.Wide = anyProtocol && (anyDestination || scope.ExceptTo)
	if scope.Source = len(scope.In) > 0 || slices.Max(raw[2*size:3*size]) != 0; inverts&invertsIn != 0 {
		scope.In = nil
	}
	return scope
}

func decode(family kernel.Family, info tableInfo, blob []byte) model.Table {
	entries := splitEntries(family, blob, info.entries)
	// A user's chain starts after an ERROR entry that has its name.
	starts := map[int]string{}
	for hook, name := range hookNames {
		if info.validHooks&(1<<hook) != 0 {
			starts[int(info.hookEntry[hook])] = name
		}
	}
	for i, e := range entries[:len(entries)-1] {
		if e.target == "ERROR" {
			starts[entries[i+1].offset] = cString(e.data)
		}
	}
	rulesOf, current := map[string][]model.Rule{}, ""
	scopesOf, jumps := map[string][]model.Scope{}, map[string]int{}
	markingsOf := map[string][]model.Marking{}
	// Only an output chain's are ever asked for, and the entries cannot be kept for later.
	const output = 3
	filtersOutput := cString(info.name[:]) == "filter" && info.hookEntry[output] != info.underflow[output]
	selectorsOf := map[string][]model.Selector{}
	for _, e := range entries {
		if name, ok := starts[e.offset]; ok {
			current = name
		}
		if e.target != "ERROR" {
			rulesOf[current] = append(rulesOf[current],
				model.Rule{Conditional: e.conditional, Verdict: e.verdict(starts), Goto: e.goes, Rejects: e.rejects()})
			scopesOf[current] = append(scopesOf[current], e.scope)
			markingsOf[current] = append(markingsOf[current], e.marking)
			jumps[e.verdict(starts)]++
			if filtersOutput {
				selectorsOf[current] = append(selectorsOf[current], e.selector(family))
			}
		}
	}
	table := model.Table{}
	for name, rules := range rulesOf {
		policy := len(rules) - 1
		table[name] = &model.Chain{
			PolicyDrop: rules[policy].Verdict == model.Drop, Uses: policy + jumps[name], Rules: model.Fixed(rules[:policy]),
			Scopes:   func() []model.Scope { return scopesOf[name][:policy] },
			Markings: func() []model.Marking { return markingsOf[name][:policy] },
			MayMark:  slices.Contains(hookNames[:], name) && cString(info.name[:]) != "nat", BeforeRouting: name == "PREROUTING",
		}
		if filtersOutput {
			table[name].Selectors = func() []model.Selector { return selectorsOf[name][:policy] }
		}
	}
	return table
}

func (e entry) rejects() model.Protocols {
	if e.target != "REJECT" {
		return 0
	} else if e.limited && e.protocol == 0 {
		return model.RejectsTCP
	}
	return model.Rejecting(e.protocol)
}

func (e entry) verdict(starts map[int]string) string {
	if e.target == "REJECT" {
		return model.Drop
	} else if e.target != "" {
		return ""
	}
	switch code := int32(binary.NativeEndian.Uint32(e.data)); code {
	case -1:
		return model.Drop
	case -2:
		return model.Accept
	case -5:
		return model.Return
	default:
		return starts[int(code)]
	}
}

// The kernel's list of legacy tables belongs to whoever was root when the network namespace was made.
// RootlessKit makes that together with the user namespace, before anybody is root there, so the list
// is closed to it for good. The tables are then asked for by name. That makes them, empty, but only
// in the user's own namespace.
var usualTables = []string{"filter", "nat", "mangle", "raw"}

// legacyNames lists the family's tables. If hidden, they are only those that may exist.
func legacyNames(family kernel.Family) (names []string, hidden bool, _ error) {
	list, err := os.ReadFile("/proc/thread-self/net/" + kernel.Pick(family, "ip", "ip6") + "_tables_names")
	if errors.Is(err, fs.ErrPermission) {
		return usualTables, true, nil
	} else if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, false, fmt.Errorf("list the tables of iptables-legacy: %w", err)
	}
	return strings.Fields(string(list)), false, nil
}

// saveByName is Save for an iptables-legacy that has failed to read that list. Any other failure stands.
func (t Tool) saveByName(failure error) (Saved, error) {
	family := kernel.IPv4
	if strings.HasPrefix(filepath.Base(t.save), "ip6") {
		family = kernel.IPv6
	}
	if _, hidden, _ := legacyNames(family); !hidden || !strings.Contains(failure.Error(), "_tables_names") {
		return nil, failure
	}
	tables, err := new(Legacy).Peek(family)
	if err != nil {
		return nil, err
	}
	var all []byte
	for name := range tables {
		out, err := program.Command{Path: t.save, Args: []string{"-t", name}, Timeout: toolTimeout}.Run()
		if err != nil {
			return nil, err
		}
		all = append(all, out...)
	}
	return Parse(string(all)), nil
}
