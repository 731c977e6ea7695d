package plugin

import (
	"cmp"
	"encoding/json"
	"net/netip"
	"slices"
	"strings"
	"unicode"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/host/firewall"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

type portmap struct {
	Backend              string   `json:"backend"`
	SNAT                 *bool    `json:"snat"`
	MasqAll              bool     `json:"masqAll"`
	MarkMasqBit          *int     `json:"markMasqBit"`
	ExternalSetMarkChain string   `json:"externalSetMarkChain"`
	ConditionsV4         []string `json:"conditionsV4"`
	ConditionsV6         []string `json:"conditionsV6"`
	portKeys

	preference firewall.Preference
	// mappings has one for each family where the runtime names no hostIP.
	mappings []ledger.Mapping
}

func (p *portmap) prepare(c *call) error { return cmp.Or(p.prepareKeys(c), c.needPrev()) }

func (p *portmap) prepareKeys(c *call) (err error) {
	if p.preference, err = parseBackend("backend", p.Backend); err != nil {
		return err
	}
	if p.ExternalSetMarkChain != "" {
		if p.MarkMasqBit != nil {
			return invalid("markMasqBit", "it cannot go with externalSetMarkChain; keep one")
		}
		const key = "externalSetMarkChain"
		err = cmp.Or(validateChainName(key, p.ExternalSetMarkChain), p.requireBackend(key, firewall.UseIPTables))
	}
	p.MarkMasqBit = cmp.Or(p.MarkMasqBit, new(13))
	return cmp.Or(err, validateRange("markMasqBit", *p.MarkMasqBit, 0, 31), p.prepareConditions("conditionsV4", p.ConditionsV4),
		p.prepareConditions("conditionsV6", p.ConditionsV6), p.prepareMappings(c.RuntimeConfig.PortMappings), refuseMisspeltSources(c))
}

// requireBackend selects the back end that a key is written for, and fails if another key has selected the other.
func (p *portmap) requireBackend(key string, preference firewall.Preference) error {
	if p.preference = cmp.Or(p.preference, preference); p.preference != preference {
		return invalid(key, "it is for %s, while backend or another key selects %s", preference, p.preference)
	}
	return nil
}

func (p *portmap) prepareConditions(key string, words []string) error {
	if len(words) == 0 {
		return nil
	}
	preference, separators := firewall.UseNFTables, ";#"
	if strings.HasPrefix(words[0], "-") || strings.HasPrefix(words[0], "!") {
		preference, separators = firewall.UseIPTables, ""
	}
	for _, word := range words {
		if word == "" || strings.ContainsFunc(word, unicode.IsControl) || strings.ContainsAny(word, separators) {
			return invalid(key, "%.80q is empty, or would end the rule", word)
		}
	}
	return p.requireBackend(key, preference)
}

func (p *portmap) prepareMappings(list []portMapping) (err error) {
	p.mappings, err = p.resolve(list)
	return err
}

// refuseMisspeltSources fails an ADD that would publish a port to everybody because a key for its sources is misspelt.
// Other verbs go on, since a failed CHECK or STATUS would end running pods.
func refuseMisspeltSources(c *call) error {
	if c.verb != "ADD" || len(c.RuntimeConfig.PortMappings) == 0 {
		return nil
	}
	var keys map[string]json.RawMessage
	_ = c.decode(&keys) // It has been decoded before.
	for key := range keys {
		if len(key) > 32 {
			continue // It is like neither key, and comparing costs time by its length.
		}
		if meant := Nearest(key, []string{"allowedSources", "allowedSourcesByPort"}); meant != "" && !strings.EqualFold(key, meant) {
			return invalid(key, "it looks misspelt, and the ports would be open to everybody; write %q, or remove it", meant)
		}
	}
	return nil
}

// driver picks a firewall driver that can serve the ports, which may be nil.
func (p *portmap) driver(a *attach.Attachment, ports *ledger.Ports) (ledger.Driver, error) {
	driver, err := a.Driver(p.preference)
	if err != nil {
		return "", err
	}
	return driver, firewall.CanServe(driver, ports)
}

// plan returns nil if no mapping can be served.
func (p *portmap) plan(addresses []netip.Prefix) *ledger.Ports {
	ports := &ledger.Ports{MarkBit: *p.MarkMasqBit, MarkChain: p.ExternalSetMarkChain}
	if snat := p.SNAT == nil || *p.SNAT; snat && p.MasqAll {
		ports.SNAT = ledger.SNATAll
	} else if snat {
		ports.SNAT = ledger.SNATHairpin
	}
	for _, family := range kernel.Families {
		i := slices.IndexFunc(addresses, func(address netip.Prefix) bool { return kernel.FamilyOf(address.Addr()) == family })
		served := slices.DeleteFunc(slices.Clone(p.mappings), func(m ledger.Mapping) bool {
			return kernel.FamilyOf(m.HostIP) != family || m.HostIP == netip.IPv6Loopback()
		})
		if i >= 0 && len(served) > 0 {
			ports.Targets = append(ports.Targets, ledger.Target{
				Address: addresses[i], Conditions: kernel.Pick(family, p.ConditionsV4, p.ConditionsV6),
			})
			ports.Mappings = append(ports.Mappings, served...)
		}
	}
	if len(ports.Mappings) == 0 {
		return nil
	}
	return ports
}

// warnOfUnserved names a port that got no rule. That is no error, since runtimes
// send a pod's mappings to each of its networks, of whatever family.
func (p *portmap) warnOfUnserved(a *attach.Attachment, ports *ledger.Ports) {
	type port struct {
		protocol ledger.Protocol
		number   uint16
	}
	served := map[port]bool{}
	for _, mapping := range (ledger.Firewall{Ports: ports}).Mappings() {
		served[port{mapping.Protocol, mapping.HostPort}] = true
	}
	for _, mapping := range p.mappings {
		if !served[port{mapping.Protocol, mapping.HostPort}] {
			a.Warn("host port %s is not published: the container has no address of that family, or it is ::1, which Linux cannot forward", mapping)
			return
		}
	}
}

func needsLocalnet(ports *ledger.Ports) bool {
	return ports != nil && ports.SNAT != "" && slices.ContainsFunc(ports.Mappings, func(m ledger.Mapping) bool {
		return m.HostIP.Is4() && (m.HostIP.IsUnspecified() || m.HostIP.IsLoopback())
	})
}

func (p *portmap) add(c *call, a *attach.Attachment) (cni.Result, error) {
	ports := p.plan(c.prev.Addresses(c.key.IfName))
	p.warnOfUnserved(a, ports)
	if ports == nil {
		a.RepairFirewall()
		return *c.prev, nil
	}
	driver, err := p.driver(a, ports)
	if err == nil {
		err = a.Supersede()
	}
	if err != nil {
		return cni.Result{}, err
	}
	if needsLocalnet(ports) {
		if toward := link.Toward(ports.Targets[0].Address.Addr()); toward != nil {
			ports.Localnet = toward.Attrs().Name
		}
	}
	return *c.prev, a.Make(ledger.Parts{Firewall: &ledger.Firewall{Driver: driver, Ports: ports}})
}

func (p *portmap) check(c *call, ns *kernel.Namespace, recorded bool) error {
	return c.checkRecorded(ns, recorded || p.plan(c.prev.Addresses(c.key.IfName)) == nil)
}

func (p *portmap) status(_ *call, engine *attach.Engine) error {
	_, err := engine.Firewall.Choose(p.preference)
	return err
}
