package firewall

import (
	"fmt"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/host/firewall/iptables"
	"github.com/cleatnet/cleat/internal/host/firewall/nft"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Choice is a back end and the reason for it.
type Choice struct {
	Driver ledger.Driver `json:"driver"`
	Reason string        `json:"reason"`
}

func (c Choice) String() string { return fmt.Sprintf("%s, since %s", c.Driver, c.Reason) }

// Detect tells where the host keeps its rules: with iptables-legacy, or in
// nftables, for which it answers iptables-nft. Cleat's own rules do not count.
func (f *Firewall) Detect() (Choice, error) {
	var s snapshot
	if err := s.readLegacy(&f.legacy); err != nil {
		return Choice{}, err
	}
	hinted := func(backend ledger.Driver) bool {
		return s.hasChain(backend, "KUBE-IPTABLES-HINT", "KUBE-KUBELET-CANARY")
	}
	legacyRules, nftRules := 0, 0
	for _, tables := range s.legacy {
		for _, table := range tables {
			legacyRules += table.ForeignRules()
		}
	}
	legacyHint := hinted(ledger.IPTablesLegacy)
	if !legacyHint && legacyRules == 0 {
		return Choice{ledger.IPTablesNFT, "iptables-legacy holds no rules"}, nil
	}

	var err error
	if s.nft, err = f.conn.Peek(); err != nil {
		return Choice{}, err
	}
	if nftHint := hinted(ledger.IPTablesNFT); nftHint && !legacyHint {
		return Choice{ledger.IPTablesNFT, "the kubelet's hint chains are in iptables-nft"}, nil
	} else if legacyHint && !nftHint {
		return Choice{ledger.IPTablesLegacy, "the kubelet's hint chains are in iptables-legacy"}, nil
	}
	for id, table := range s.nft.Tables {
		if id != nft.Own && !id.IsPolicy() {
			nftRules += table.ForeignRules()
		}
	}
	choice := Choice{ledger.IPTablesNFT,
		fmt.Sprintf("others have %d rules in iptables-legacy and %d in nftables", legacyRules, nftRules)}
	if legacyRules > nftRules {
		choice.Driver = ledger.IPTablesLegacy
	}
	return choice, s.nft.Err
}

// Preference is what a configuration says about the driver.
type Preference string

// The preferences. The zero value follows the host.
const (
	UseIPTables Preference = "iptables"
	UseNFTables Preference = "nftables"
)

// Choose picks the driver for new rules.
func (f *Firewall) Choose(preference Preference) (Choice, error) {
	if preference == UseNFTables {
		if err := f.probeNFT(); err != nil {
			return Choice{}, cni.UnsupportedField.Errorf("the configuration asks for nftables: %w", err)
		}
		return Choice{ledger.NFT, "the configuration asks for it"}, nil
	}
	host, err := f.Detect()
	switch {
	case err != nil:
		return Choice{}, err
	case preference == UseIPTables:
		return f.withTool(Choice{host.Driver, "the configuration asks for iptables, and " + host.Reason})
	case host.Driver == ledger.IPTablesLegacy, link.Exists("kube-ipvs0"):
		if host.Driver == ledger.IPTablesNFT {
			// Service addresses are local there, and only a rule in iptables' own table keeps host ports off them.
			host.Reason = "kube-proxy runs in IPVS mode"
		}
		_, toolErr := iptables.FindTool(host.Driver, kernel.IPv4)
		if toolErr == nil {
			return host, nil
		}
		return Choice{ledger.NFT, host.Reason + ", but no program for that is installed"}, both(toolErr, f.probeNFT())
	}
	nftErr := f.probeNFT()
	if nftErr == nil {
		return Choice{ledger.NFT, host.Reason}, nil
	}
	choice, err := f.withTool(Choice{host.Driver, nftErr.Error()})
	return choice, both(nftErr, err)
}

// CanServe refuses ports that the driver cannot express on this host.
func CanServe(driver ledger.Driver, ports *ledger.Ports) error {
	if driver == ledger.NFT {
		return nil
	}
	for _, mapping := range (ledger.Firewall{Ports: ports}).Mappings() {
		if !mapping.IsRange() || mapping.Shift() == 0 {
			continue
		}
		if tool, err := iptables.FindTool(driver, kernel.FamilyOf(mapping.HostIP)); err != nil || tool.ShiftsPorts() {
			return err
		}
		return cni.UnsupportedField.Errorf("host ports %s: this iptables cannot lead a range to other numbers, which takes iptables 1.8 and "+
			"Linux 4.19; use the same ports in the container, or a mapping for each", mapping)
	}
	return nil
}

// both returns an error only if both drivers have failed.
func both(first, second error) error {
	if first == nil || second == nil {
		return nil
	}
	return fmt.Errorf("no firewall driver works on this host: %w; and %w", first, second)
}

// withTool falls back on iptables-legacy where that is the host's only iptables, or the only one that its kernel can serve.
func (f *Firewall) withTool(choice Choice) (Choice, error) {
	if choice.Driver == ledger.IPTablesNFT && f.conn.Absent() {
		choice = Choice{ledger.IPTablesLegacy, choice.Reason + "; iptables-nft needs the module nf_tables"}
	}
	_, err := iptables.FindTool(choice.Driver, kernel.IPv4)
	if err != nil && choice.Driver == ledger.IPTablesNFT {
		if _, legacyErr := iptables.FindTool(ledger.IPTablesLegacy, kernel.IPv4); legacyErr == nil {
			return Choice{ledger.IPTablesLegacy, choice.Reason + ", and the host has no other iptables"}, nil
		}
	}
	return choice, err
}

// probeNFT caches a success, because a probe costs as much as a DEL.
func (f *Firewall) probeNFT() error {
	const cache = "nft-works"
	var works bool
	if f.Ledger.LoadCache(cache, &works) && !kernel.InetNAT.Disabled() {
		return nil
	}
	err := f.conn.Probe()
	if err == nil {
		f.Ledger.StoreCache(cache, true)
	}
	return err
}
