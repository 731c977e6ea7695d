package plugin

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
)

// maxNetworks is the limit on one list of sources or destinations.
const maxNetworks = 256

// parseNetworks reads a list of subnets and addresses.
func parseNetworks(key string, texts []string) ([]netip.Prefix, error) {
	if len(texts) > maxNetworks {
		return nil, invalid(key, "%d entries are more than the limit of %d", len(texts), maxNetworks)
	}
	var networks []netip.Prefix
	for i, text := range texts {
		spelt := text
		if addr, err := netip.ParseAddr(text); err == nil {
			spelt = fmt.Sprintf("%s/%d", text, addr.BitLen())
		}
		network, err := netip.ParsePrefix(spelt)
		if err != nil || network.Addr().Is4In6() {
			return nil, invalid(fmt.Sprintf("%s[%d]",
				key, i), "%.80q is not an address or a subnet, such as 10.0.0.0/8 or 2001:db8::1", text)
		}
		networks = append(networks, network.Masked())
	}
	return outermost(networks), nil
}

// parseSources refuses an empty list, which could mean everybody or nobody.
func parseSources(key string, texts []string) ([]netip.Prefix, error) {
	if texts != nil && len(texts) == 0 {
		return nil, invalid(key, `it is empty; list the sources, or ["0.0.0.0/0", "::/0"] for all`)
	}
	return parseNetworks(key, texts)
}

// outermost sorts networks, and drops each that another contains.
func outermost(networks []netip.Prefix) (kept []netip.Prefix) {
	slices.SortFunc(networks, netip.Prefix.Compare)
	for _, network := range networks {
		if len(kept) == 0 || !kept[len(kept)-1].Overlaps(network) {
			kept = append(kept, network)
		}
	}
	return kept
}

// narrow returns the networks that are in both lists. An empty list stands for every address.
func narrow(a, b []netip.Prefix) (both []netip.Prefix) {
	if len(a) == 0 || len(b) == 0 {
		return slices.Concat(a, b)
	}
	for _, one := range a {
		for _, other := range b {
			if one.Overlaps(other) && one.Bits() > other.Bits() {
				both = append(both, one)
			} else if one.Overlaps(other) {
				both = append(both, other)
			}
		}
	}
	return outermost(both)
}

// exemptKeys are for the types that masquerade.
type exemptKeys struct {
	IPMasqExempt []string `json:"ipMasqExempt"`

	exempt []netip.Prefix
}

func (k *exemptKeys) prepareExempt(masquerades bool) (err error) {
	if len(k.IPMasqExempt) > 0 && !masquerades {
		return invalid("ipMasqExempt",
			"this plugin does not masquerade here; set ipMasq, or where cleatd masquerades, give it --masquerade-exempt=%.200s",
			strings.Join(k.IPMasqExempt, ","))
	}
	k.exempt, err = parseNetworks("ipMasqExempt", k.IPMasqExempt)
	return err
}
