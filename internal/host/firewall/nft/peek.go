package nft

import (
	"encoding/binary"
	"errors"
	"fmt"
	"sync"

	"github.com/google/nftables"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/model"
)

// TableID names a table. Those of iptables-nft have a kernel.Family and the usual names.
type TableID struct {
	Family nftables.TableFamily
	Name   string
}

// Own is Cleat's table.
var Own = TableID{table.Family, table.Name}

var (
	// Policy is the table in which the agent enforces NetworkPolicy.
	Policy = TableID{nftables.TableFamilyINet, "cleat_policy"}
	// BridgePolicy is the one for what only a bridge sees.
	BridgePolicy = TableID{nftables.TableFamilyBridge, "cleat_policy"}
)

// IsPolicy reports whether it is one of those.
func (id TableID) IsPolicy() bool { return id == Policy || id == BridgePolicy }

// Families returns the IP versions whose packets pass a table of the family inet, ip or ip6.
func (id TableID) Families() []kernel.Family {
	if id.Family == nftables.TableFamilyINet {
		return kernel.Families
	}
	return []kernel.Family{kernel.Family(id.Family)}
}

func (id TableID) library() *nftables.Table { return &nftables.Table{Family: id.Family, Name: id.Name} }

func (id TableID) String() string {
	families := map[nftables.TableFamily]string{
		nftables.TableFamilyINet: "inet", nftables.TableFamilyIPv4: "ip", nftables.TableFamilyIPv6: "ip6",
		nftables.TableFamilyBridge: "bridge", nftables.TableFamilyARP: "arp", nftables.TableFamilyNetdev: "netdev",
	}
	return fmt.Sprintf("%s %s", families[id.Family], id.Name)
}

// Ruleset is everybody's tables.
type Ruleset struct {
	Tables map[TableID]model.Table
	// Forward and Output list each table's chains on those hooks.
	Forward, Output map[TableID][]string
	// Available says that the kernel has nftables loaded.
	Available bool
	// Err is set once a chain's rules, which are read on demand, could not be.
	Err error
}

// Peek lists the host's chains. It loads no module.
func (c *Conn) Peek() (*Ruleset, error) {
	ruleset := &Ruleset{Tables: map[TableID]model.Table{}, Forward: map[TableID][]string{}, Output: map[TableID][]string{}}
	if !kernel.ModuleLoaded("nf_tables") {
		return ruleset, nil
	}
	chains, err := c.allChains()
	if errors.Is(err, unix.EINVAL) || errors.Is(err, unix.EPROTONOSUPPORT) {
		return ruleset, nil // The kernel has no nf_tables.
	} else if err != nil {
		return nil, err
	}
	ruleset.Available = true
	for _, chain := range chains {
		id, name := TableID{chain.family, chain.At(unix.NFTA_CHAIN_TABLE).Text()}, chain.At(unix.NFTA_CHAIN_NAME).Text()
		if ruleset.Tables[id] == nil {
			ruleset.Tables[id] = model.Table{}
		}
		hook := chain.At(unix.NFTA_CHAIN_HOOK, unix.NFTA_HOOK_HOOKNUM)
		routed := id.Family == nftables.TableFamilyINet ||
			id.Family == nftables.TableFamilyIPv4 || id.Family == nftables.TableFamilyIPv6
		if routed && hook.Number() == unix.NF_INET_FORWARD {
			ruleset.Forward[id] = append(ruleset.Forward[id], name)
		} else if routed && hook.Number() == unix.NF_INET_LOCAL_OUT {
			ruleset.Output[id] = append(ruleset.Output[id], name)
		}
		objects := sync.OnceValue(func() []object {
			objects, err := c.dumpChain(id, name)
			ruleset.Err = errors.Join(ruleset.Err, err)
			return objects
		})
		mayMark, beforeRouting := hookRole(chain)
		ruleset.Tables[id][name] = &model.Chain{
			MayMark: mayMark, BeforeRouting: beforeRouting,
			PolicyDrop: hook != nil && chain.At(unix.NFTA_CHAIN_POLICY).Number() == uint32(nftables.ChainPolicyDrop),
			Priority:   int32(chain.At(unix.NFTA_CHAIN_HOOK, unix.NFTA_HOOK_PRIORITY).Number()),
			Uses:       int(chain.At(unix.NFTA_CHAIN_USE).Number()),
			Rules: sync.OnceValue(func() (rules []model.Rule) {
				for _, rule := range objects() {
					rules = append(rules, outline(rule))
				}
				return rules
			}),
			Scopes: func() (scopes []model.Scope) {
				for _, rule := range objects() {
					scope, err := c.scopeOf(id, expressionsOf(rule))
					scopes, ruleset.Err = append(scopes, scope), errors.Join(ruleset.Err, err)
				}
				return scopes
			},
			Selectors: sync.OnceValue(func() (selectors []model.Selector) {
				for _, rule := range objects() {
					selector, err := c.selectorOf(id, rule)
					selectors, ruleset.Err = append(selectors, selector), errors.Join(ruleset.Err, err)
				}
				return selectors
			}),
			Markings: sync.OnceValue(func() (markings []model.Marking) {
				for _, rule := range objects() {
					marking, err := c.markingOf(id, rule)
					markings, ruleset.Err = append(markings, marking), errors.Join(ruleset.Err, err)
				}
				return markings
			}),
		}
	}
	return ruleset, nil
}

// allChains lists everybody's chains, which can be many thousands, once for each generation of the ruleset.
func (c *Conn) allChains() ([]object, error) {
	generation, err := c.Generation()
	if err != nil {
		return nil, err
	}
	if generation != c.listed {
		chains, err := c.ask(unix.NFT_MSG_GETCHAIN, netlink.Dump, nftables.TableFamilyUnspecified)
		if err != nil {
			return nil, err
		}
		c.chains, c.listed = chains, generation
	}
	return c.chains, nil
}

// Owned reports whether the kernel lets only the program that made a table change it.
func (c *Conn) Owned(id TableID) (bool, error) {
	const owner = 2 // NFT_TABLE_F_OWNER, from Linux 5.12.
	tables, err := c.ask(unix.NFT_MSG_GETTABLE, 0, id.Family, named(unix.NFTA_TABLE_NAME, id.Name))
	return len(tables) > 0 && tables[0].At(unix.NFTA_TABLE_FLAGS).Number()&owner != 0, err
}

// HasOpeningSet reports whether another program's table has a set of Cleat's.
func (c *Conn) HasOpeningSet(id TableID) (bool, error) {
	var f layout
	err := ownObjects{c, id}.readSets(&f)
	return len(f.items) > 0, err
}

func outline(rule object) model.Rule {
	out := model.Rule{Handle: handleIn(rule.At(unix.NFTA_RULE_HANDLE)), Comment: commentIn(rule.At(unix.NFTA_RULE_USERDATA))}
	var logs, limited bool
	for _, expression := range rule.At(unix.NFTA_RULE_EXPRESSIONS).All() {
		data := expression.At(unix.NFTA_EXPR_DATA)
		switch expression.At(unix.NFTA_EXPR_NAME).Text() {
		case "counter":
		case "log":
			logs = true
		case "limit":
			limited = true
		case "objref":
			out.Conditional = out.Conditional || data.At(unix.NFTA_OBJREF_IMM_TYPE).Number() != unix.NFT_OBJECT_COUNTER
		case "reject":
			out.Verdict, out.Native = model.Drop, true
		case "ct", "lookup":
			out.Conditional, out.Native = true, true
		case "meta":
			setsMark := data.At(unix.NFTA_META_SREG) != nil && data.At(unix.NFTA_META_KEY).Number() == unix.NFT_META_MARK
			out.Conditional, out.Native = true, out.Native || setsMark
		case "target":
			if data.At(unix.NFTA_TARGET_NAME).Text() == "REJECT" {
				out.Verdict = model.Drop
			}
		case "match":
			if data.At(unix.NFTA_MATCH_NAME).Text() == "comment" {
				out.Comment = data.At(unix.NFTA_MATCH_INFO).Text()
			} else {
				out.Conditional = true
			}
		case "immediate":
			verdict := data.At(unix.NFTA_IMMEDIATE_DATA, unix.NFTA_DATA_VERDICT)
			out.Verdict, out.Goto = verdictOf(verdict), int32(verdict.At(unix.NFTA_VERDICT_CODE).Number()) == unix.NFT_GOTO
		default:
			out.Conditional = true
		}
	}
	out.OnlyLogs = logs && !out.Conditional && out.Verdict == ""
	if out.Conditional = out.Conditional || limited; out.Conditional && out.Verdict == model.Drop {
		out.Rejects = rejected(rule.At(unix.NFTA_RULE_EXPRESSIONS))
	}
	return out
}

// handleIn reads the number that the kernel gave an object. It gives none twice in a table, and none is zero.
func handleIn(a kernel.Attributes) uint64 {
	if len(a) != 8 {
		return 0
	}
	return binary.BigEndian.Uint64(a)
}

func verdictOf(verdict kernel.Attributes) string {
	if verdict == nil {
		return ""
	}
	switch int32(verdict.At(unix.NFTA_VERDICT_CODE).Number()) {
	case int32(nftables.ChainPolicyDrop):
		return model.Drop
	case int32(nftables.ChainPolicyAccept):
		return model.Accept
	case unix.NFT_RETURN:
		return model.Return
	default:
		return verdict.At(unix.NFTA_VERDICT_CHAIN).Text()
	}
}
