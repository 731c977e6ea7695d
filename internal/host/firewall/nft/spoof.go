package nft

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/binaryutil"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/nft/stmt"
)

// Spoof is the table that holds bridge ports to their containers' MAC addresses. It has one rule and two sets: the ports that
// have the MAC spoof check, and each one paired with its address.
var Spoof = TableID{nftables.TableFamilyBridge, "cleat_spoof"}

const (
	spoofChain, portSet, sourceSet = "prerouting", "ports", "sources"
	// The priority at which ebtables translates, as the reference plugin has it.
	spoofPriority = -300
)

func (c *Conn) spoofKeys(set string) (keys [][]byte, _ error) {
	runs, err := c.dumpElements(Spoof, set)
	for _, run := range runs {
		for _, found := range run.At(unix.NFTA_SET_ELEM_LIST_ELEMENTS).All() {
			keys = append(keys, found.At(unix.NFTA_SET_ELEM_KEY, unix.NFTA_DATA_VALUE))
		}
	}
	return keys, err
}

// spoofState is what the table says of one port.
type spoofState struct {
	hasRule, checked bool
	sources          [][]byte
	// ports and pairs are the whole of the two sets.
	ports, pairs [][]byte
}

func (c *Conn) spoofState(port string) (state spoofState, _ error) {
	name := stmt.LinkName(port)
	hasRule, rulesErr := c.hasSpoofRule()
	ports, portsErr := c.spoofKeys(portSet)
	sources, err := c.spoofKeys(sourceSet)
	state.checked = slices.ContainsFunc(ports, func(key []byte) bool { return bytes.Equal(key, name) })
	state.ports, state.pairs = ports, slices.Clone(sources)
	state.hasRule = hasRule
	state.sources = slices.CompactFunc(slices.DeleteFunc(sources,
		func(key []byte) bool { return !bytes.HasPrefix(key, name) }), bytes.Equal)
	return state, errors.Join(rulesErr, portsErr, err)
}

func (s spoofState) holds(source []byte) bool {
	return s.hasRule && s.checked && len(s.sources) == 1 && bytes.Equal(s.sources[0], source)
}

// AddSpoofCheck makes a port pass only frames from that address, or removes the port's check if mac is nil. The table is
// deleted with its last port. Callers must hold a common lock. A removal also deletes the ports that are gone, which a saved
// ruleset can bring back.
func (c *Conn) AddSpoofCheck(port string, mac net.HardwareAddr, gone func(port string) bool) error {
	name, source := stmt.LinkName(port), stmt.Concat(stmt.LinkName(port), mac)
	if mac == nil {
		// Asking by name could load the modules.
		if ruleset, err := c.Peek(); err != nil || ruleset.Tables[Spoof] == nil {
			return err
		}
	}
	state, err := c.spoofState(port)
	if err == nil && !state.holds(source) {
		err = c.Commit(func(batch *nftables.Conn) error {
			if mac != nil {
				return state.queue(batch, name, source)
			}
			return state.queueRemoval(batch, func(key []byte) bool {
				return bytes.HasPrefix(key, name) || gone(kernel.Attributes(key[:min(len(key), len(name))]).Text())
			})
		})
	}
	if err != nil {
		return fmt.Errorf("macspoofchk: write nftables table %s (this needs the kernel module nf_tables, with CONFIG_NF_TABLES_BRIDGE): %w", Spoof, err)
	}
	return nil
}

func spoofSets() (ports, sources *nftables.Set) {
	in := Spoof.library()
	return &nftables.Set{Table: in, Name: portSet, KeyType: nftables.TypeIFName, KeyByteOrder: binaryutil.NativeEndian},
		&nftables.Set{Table: in, Name: sourceSet, KeyType: nftables.MustConcatSetType(nftables.TypeIFName, nftables.TypeEtherAddr)}
}

// queueRemoval deletes the elements whose keys pass a test.
func (s spoofState) queueRemoval(batch *nftables.Conn, goes func(key []byte) bool) (err error) {
	if !slices.ContainsFunc(s.ports, func(key []byte) bool { return !goes(key) }) {
		batch.DelTable(batch.AddTable(Spoof.library()))
		return nil
	}
	ports, sources := spoofSets()
	for set, keys := range map[*nftables.Set][][]byte{ports: s.ports, sources: s.pairs} {
		// A hash table that grows during the listing can repeat an element.
		for _, key := range slices.CompactFunc(slices.SortedFunc(slices.Values(keys), bytes.Compare), bytes.Equal) {
			if goes(key) {
				own := []nftables.SetElement{{Key: key}}
				// Adding first makes a deletion safe, whatever has happened since.
				batch.AddTable(set.Table)
				err = errors.Join(err, batch.AddSet(set, own), batch.SetDeleteElements(set, own))
			}
		}
	}
	return err
}

func (s spoofState) queue(batch *nftables.Conn, name, source []byte) error {
	in := batch.AddTable(Spoof.library())
	ports, sources := spoofSets()
	err := errors.Join(batch.AddSet(ports, []nftables.SetElement{{Key: name}}), batch.AddSet(sources, nil))
	for _, old := range s.sources {
		err = errors.Join(err, batch.SetDeleteElements(sources, []nftables.SetElement{{Key: old}}))
	}
	err = errors.Join(err, batch.SetAddElements(sources, []nftables.SetElement{{Key: source}}))
	if !s.hasRule {
		hook := batch.AddChain(&nftables.Chain{
			Table: in, Name: spoofChain, Type: nftables.ChainTypeFilter, Hooknum: nftables.ChainHookPrerouting,
			Priority: nftables.ChainPriorityRef(spoofPriority),
		})
		batch.FlushChain(hook)
		sourceMAC := stmt.Payload(expr.PayloadBaseLLHeader, 6, 6)
		batch.AddRule(&nftables.Rule{
			Table: in, Chain: hook, Exprs: slices.Concat(stmt.MemberOf(portSet, stmt.InputLink),
				stmt.NotMemberOf(sourceSet, stmt.InputLink, sourceMAC), stmt.Drop),
		})
	}
	return err
}

// SpoofChecks is one look at the table Spoof, against which any number of ports can be checked.
type SpoofChecks struct {
	hasRule bool
	ports   map[string]bool
	// sources has the keys of each port's pairs.
	sources map[string]map[string]bool
}

func (c *Conn) hasSpoofRule() (bool, error) {
	rules, err := c.dumpChain(Spoof, spoofChain)
	return len(rules) == 1, err
}

// SpoofChecks reads the table.
func (c *Conn) SpoofChecks() (SpoofChecks, error) {
	state, err := c.spoofState("")
	checks := SpoofChecks{hasRule: state.hasRule, ports: map[string]bool{}, sources: map[string]map[string]bool{}}
	for _, key := range state.ports {
		checks.ports[string(key)] = true
	}
	for _, key := range state.pairs {
		name := string(key[:min(len(key), unix.IFNAMSIZ)])
		if checks.sources[name] == nil {
			checks.sources[name] = map[string]bool{}
		}
		checks.sources[name][string(key)] = true
	}
	return checks, err
}

// Has reports whether a port passes only frames from that address.
func (g SpoofChecks) Has(port string, mac net.HardwareAddr) bool {
	name := stmt.LinkName(port)
	sources := g.sources[string(name)]
	return g.hasRule && g.ports[string(name)] && len(sources) == 1 && sources[string(stmt.Concat(name, mac))]
}

// RestoreSpoofCheck is AddSpoofCheck for one of many ports. It reads no set again, unless the port had an address in them.
func (c *Conn) RestoreSpoofCheck(seen SpoofChecks, port string, mac net.HardwareAddr) error {
	name := stmt.LinkName(port)
	if len(seen.sources[string(name)]) > 0 {
		return c.AddSpoofCheck(port, mac, nil)
	}
	hasRule, err := c.hasSpoofRule()
	if err := errors.Join(err, c.Commit(func(batch *nftables.Conn) error {
		return spoofState{hasRule: hasRule}.queue(batch, name, stmt.Concat(name, mac))
	})); err != nil {
		return fmt.Errorf("macspoofchk: write nftables table %s: %w", Spoof, err)
	}
	return nil
}
