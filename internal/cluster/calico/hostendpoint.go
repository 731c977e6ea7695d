package calico

import "encoding/json"

// DefaultAllow is the profile that allows whatever no policy has decided.
const DefaultAllow = "projectcalico-default-allow"

// HostEndpoint is the spec of a HostEndpoint.
type HostEndpoint struct {
	Node, InterfaceName   string
	ExpectedIPs, Profiles []string
	// Ports is for the translation to read.
	Ports json.RawMessage
}
