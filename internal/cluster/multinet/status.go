package multinet

import (
	"cmp"
	"encoding/json"
	"net/netip"
	"os"
	"slices"

	spec "github.com/containernetworking/cni/pkg/types"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/ledger"
)

type status struct {
	Name       string          `json:"name"`
	Interface  string          `json:"interface,omitempty"`
	IPs        []netip.Addr    `json:"ips,omitempty"`
	MAC        string          `json:"mac,omitempty"`
	MTU        int             `json:"mtu,omitempty"`
	Default    bool            `json:"default,omitempty"`
	DNS        spec.DNS        `json:"dns"`
	DeviceInfo json.RawMessage `json:"device-info,omitempty"`
	Gateway    []netip.Addr    `json:"gateway,omitempty"`
}

// Status returns the text of the pod's status annotation.
func Status(members []ledger.Member, results []cni.Result) string {
	all := []status{}
	for i, member := range members {
		if member.Name != "" && Attached(member) {
			entries := statusOf(member, results[i])
			if i == 0 {
				entries[defaultEntry(entries, member.IfName, results[i])].Default = true
			}
			all = append(all, entries...)
		}
	}
	text, _ := json.MarshalIndent(all, "", "    ") // The devices' text has been checked.
	return string(text)
}

// defaultEntry picks, of the default network's interfaces, the first with a gateway, or else the one that the runtime named.
func defaultEntry(entries []status, ifName string, result cni.Result) int {
	for _, ip := range result.IPs {
		at := slices.IndexFunc(entries, func(s status) bool { return slices.Contains(s.IPs, ip.Address.Addr()) })
		if at >= 0 && ip.Interface != nil && ip.Gateway.IsValid() {
			return at
		}
	}
	return max(0, slices.IndexFunc(entries, func(s status) bool { return s.Interface == ifName }))
}

// statusOf returns an entry for each interface in the pod, or one entry if the result lists none.
func statusOf(member ledger.Member, result cni.Result) (entries []status) {
	common := status{Name: member.Name, DNS: result.DNS}
	if info, _ := os.ReadFile(member.DeviceInfo); json.Valid(info) {
		common.DeviceInfo = info
	}
	for _, family := range kernel.Families {
		if gateway := routeGateway(&result, family); gateway.IsValid() && !gateway.IsUnspecified() {
			common.Gateway = append(common.Gateway, gateway)
		}
	}
	entryOf := map[int]int{}
	for i, in := range result.Interfaces {
		if entry := common; in.Sandbox != "" {
			entry.Interface, entry.MAC, entry.MTU = in.Name, in.MAC, in.MTU
			entryOf[i], entries = len(entries), append(entries, entry)
		}
	}
	// Results before version 0.3.0 have no list of interfaces.
	if len(result.Interfaces) == 0 {
		common.Interface = member.IfName
	}
	if len(entries) == 0 {
		entries = append(entries, common)
	}
	for _, ip := range result.IPs {
		at, inPod := entryOf[*cmp.Or(ip.Interface, new(-1))]
		if ip.Interface == nil || *ip.Interface < 0 || len(result.Interfaces) <= 1 {
			at, inPod = len(entries)-1, true
		}
		if inPod {
			entries[at].IPs = append(entries[at].IPs, ip.Address.Addr())
		}
	}
	return entries
}
