package plugin

import (
	"cmp"
	"fmt"

	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// vlanKeys put a bridge's port in VLANs.
type vlanKeys struct {
	VLAN      int `json:"vlan"`
	VLANTrunk []struct {
		ID    *int `json:"id"`
		MinID *int `json:"minID"`
		MaxID *int `json:"maxID"`
	} `json:"vlanTrunk"`
	PreserveDefaultVLAN bool `json:"preserveDefaultVlan"`
}

// parseVLANs returns nil if the port is left as the bridge makes it.
func (k vlanKeys) parseVLANs() (*ledger.VLANs, error) {
	if err := validateRange("vlan", k.VLAN, 0, link.MaxVLAN); err != nil || k.VLAN == 0 && len(k.VLANTrunk) == 0 {
		return nil, err
	}
	var tagged [link.MaxVLAN + 1]bool
	for i, entry := range k.VLANTrunk {
		at := fmt.Sprintf("vlanTrunk[%d]", i)
		if (entry.MinID == nil) != (entry.MaxID == nil) || entry.ID == nil && entry.MinID == nil {
			return nil, invalid(at, "give id, or both minID and maxID")
		}
		if entry.ID != nil {
			if err := validateRange(at+".id", *entry.ID, 1, link.MaxVLAN); err != nil {
				return nil, err
			}
			tagged[*entry.ID] = true
		}
		if entry.MinID != nil {
			if err := cmp.Or(validateRange(at+".minID", *entry.MinID, 1, link.MaxVLAN), validateRange(at+".maxID", *entry.MaxID, *entry.MinID, link.MaxVLAN)); err != nil {
				return nil, err
			}
			for id := *entry.MinID; id <= *entry.MaxID; id++ {
				tagged[id] = true
			}
		}
	}
	vlans := &ledger.VLANs{Native: cmp.Or(k.VLAN, 1), KeepDefault: k.PreserveDefaultVLAN}
	for id, carried := range tagged {
		if carried && tagged[id-1] {
			vlans.Tagged[len(vlans.Tagged)-1].Last = id
		} else if carried {
			vlans.Tagged = append(vlans.Tagged, ledger.VLANRange{First: id, Last: id})
		}
	}
	return vlans, nil
}
