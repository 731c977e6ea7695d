package calico

import (
	"crypto/sha1"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"strconv"
	"strings"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster/kube"
)

// The names of a node's annotations that are not for one family.
const (
	IPIPAddressKey = kube.CalicoPrefix + "IPv4IPIPTunnelAddr"
	asNumberKey    = kube.CalicoPrefix + "ASNumber"
	labelsKey      = kube.CalicoPrefix + "labels"
	clusterIDKey   = kube.CalicoPrefix + "RouteReflectorClusterID"
)

// AddressKey names the annotation that has a node's address, with its link's prefix length.
func AddressKey(family kernel.Family) string { return kube.CalicoPrefix + family.String() + "Address" }

// VXLANAddressKey names the annotation that has the address of a node's VXLAN device.
func VXLANAddressKey(family kernel.Family) string {
	return kube.CalicoPrefix + family.String() + "VXLANTunnelAddr"
}

func vxlanMACKey(family kernel.Family) string {
	return kube.CalicoPrefix + "VXLANTunnelMACAddr" + kernel.Pick(family, "", "V6")
}

// Node is what a Kubernetes node's annotations say to Calico. A field is zero if its annotation is missing.
type Node struct {
	*kube.Description
	Name string
	// Address is not masked: it is the node's address, and the length of its subnet.
	Address      kernel.PerFamily[netip.Prefix]
	IPIPAddress  netip.Addr
	VXLANAddress kernel.PerFamily[netip.Addr]
	// VXLANMAC follows from the name, unless an annotation gives it.
	VXLANMAC kernel.PerFamily[[6]byte]
	ASNumber uint32
	// ClusterID makes the node a route reflector.
	ClusterID netip.Addr
	// Err names the annotations that cannot be read. They count as missing.
	Err error
}

// NodeOf reads a node's annotations.
func NodeOf(name string, description *kube.Description) *Node {
	n := &Node{Description: withOwnLabels(description), Name: name}
	n.IPIPAddress, n.ClusterID = n.readAddress(IPIPAddressKey, kernel.IPv4).Addr(), n.readAddress(clusterIDKey, kernel.IPv4).Addr()
	n.read(asNumberKey, "an AS number", func(text string) (valid bool) {
		n.ASNumber, valid = ParseASNumber(text)
		return valid
	})
	for _, family := range kernel.Families {
		*n.Address.Of(family) = n.readAddress(AddressKey(family), family)
		*n.VXLANAddress.Of(family) = n.readAddress(VXLANAddressKey(family), family).Addr()
		sum := sha1.Sum([]byte(name + kernel.Pick(family, "", "-v6")))
		*n.VXLANMAC.Of(family) = [6]byte(append([]byte{0x66}, sum[:5]...))
		n.read(vxlanMACKey(family), "a unicast MAC address", func(text string) bool {
			mac, _ := net.ParseMAC(text)
			valid := len(mac) == 6 && mac[0]&1 == 0
			if valid {
				*n.VXLANMAC.Of(family) = [6]byte(mac)
			}
			return valid
		})
	}
	return n
}

// ParseASNumber reads the plain form, and the dotted one of RFC 5396.
func ParseASNumber(text string) (number uint32, valid bool) {
	parts := strings.SplitN(text, ".", 2)
	for _, part := range parts {
		value, err := strconv.ParseUint(part, 10, 32/len(parts))
		if err != nil {
			return 0, false
		}
		number = number<<16 | uint32(value)
	}
	return number, true
}

// withOwnLabels adds the labels that `calicoctl label` has given a node, which Calico keeps in an annotation. The node's
// real labels outrank them.
func withOwnLabels(description *kube.Description) *kube.Description {
	var labels map[string]string
	if json.Unmarshal([]byte(description.Calico[labelsKey]), &labels) != nil || len(labels) == 0 {
		return description
	}
	maps.Copy(labels, description.Labels)
	merged := *description
	merged.Labels = labels
	return &merged
}

func (n *Node) read(key, form string, parse func(text string) (valid bool)) {
	if text := n.Calico[key]; text != "" && !parse(text) {
		n.Err = errors.Join(n.Err, fmt.Errorf("the annotation %s of node %s is %.80q, not %s", key, n.Name, text, form))
	}
}

// readAddress accepts an address with or without a prefix length.
func (n *Node) readAddress(key string, family kernel.Family) (address netip.Prefix) {
	n.read(key, fmt.Sprintf("an %s address", family), func(text string) bool {
		found, _ := netip.ParsePrefix(text)
		if addr, err := netip.ParseAddr(text); err == nil {
			found = kernel.SingleIP(addr)
		}
		if found.IsValid() && !found.Addr().Is4In6() && kernel.FamilyOf(found.Addr()) == family {
			address = found
		}
		return address.IsValid()
	})
	return address
}
