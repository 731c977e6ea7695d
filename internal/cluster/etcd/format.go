package etcd

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"strings"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster"
)

// value is what Flannel keeps under a subnet's key, in its order.
type value struct {
	PublicIP      netip.Addr
	PublicIPv6    *netip.Addr
	BackendType   string          `json:",omitempty"`
	BackendData   json.RawMessage `json:",omitempty"`
	BackendV6Data json.RawMessage `json:",omitempty"`
	// BackendChange is Cleat's own, and Flannel ignores it.
	BackendChange json.RawMessage `json:",omitempty"`
}

// keyName returns the last part of a node's key, such as 10.5.1.0-24&fc00:0:0:1::-64.
func keyName(subnets ...netip.Prefix) string {
	names := make([]string, len(subnets))
	for i, subnet := range subnets {
		names[i] = strings.Replace(subnet.String(), "/", "-", 1)
	}
	return strings.Join(names, "&")
}

func encode(node cluster.Node) string {
	v := value{PublicIP: node.Ends.V4.Address, BackendType: node.Backend, BackendChange: []byte(node.Change),
		BackendData: []byte(node.Ends.V4.Data), BackendV6Data: []byte(node.Ends.V6.Data)}
	if node.Ends.V6.Address.IsValid() {
		v.PublicIPv6 = &node.Ends.V6.Address
	}
	text, _ := json.Marshal(v) // The back ends' data is JSON.
	return string(text)
}

// decode keeps the subnets of a node whose value cannot be read, since they are taken all the same.
func decode(name string, text []byte) (node cluster.Node) {
	node.Name = name
	for part := range strings.SplitSeq(name, "&") {
		subnet, err := netip.ParsePrefix(strings.Replace(part, "-", "/", 1))
		if err != nil || subnet.Addr().Is4In6() {
			node.Fault = fmt.Sprintf("its key %.80q does not name a subnet", name)
			return node
		}
		node.Ends.Of(kernel.FamilyOf(subnet.Addr())).Subnet = subnet.Masked()
	}
	var v value
	if err := json.Unmarshal(text, &v); err != nil || !v.PublicIP.Is4() {
		node.Fault = fmt.Sprintf("its value %.80q is not JSON with a PublicIP", text)
		return node
	}
	node.Name, node.Backend, node.Change = v.PublicIP.String(), v.BackendType, string(v.BackendChange)
	node.Ends.V4.Address, node.Ends.V4.Data = v.PublicIP, strings.TrimSuffix(string(v.BackendData), "null")
	if v.PublicIPv6 != nil {
		node.Ends.V6.Address, node.Ends.V6.Data = *v.PublicIPv6, strings.TrimSuffix(string(v.BackendV6Data), "null")
	}
	return node
}
