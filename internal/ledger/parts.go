package ledger

import (
	"encoding/json"
	"fmt"
	"net/netip"

	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/kernel"
)

// Parts are plain descriptions of what a plugin makes, in the order of making.
type Parts struct {
	Leases   *Leases   `json:"leases,omitempty"`
	Delegate *Delegate `json:"delegate,omitempty"`
	// Loopback means that the container's lo was raised.
	Loopback bool    `json:"loopback,omitempty"`
	Veth     *Veth   `json:"veth,omitempty"`
	Tuning   *Tuning `json:"tuning,omitempty"`
	Limit    *Limit  `json:"limit,omitempty"`
	// IsolatedPort is a bridge port that was cut off from the other isolated ports.
	IsolatedPort *HostLink `json:"isolatedPort,omitempty"`
	Firewall     *Firewall `json:"firewall,omitempty"`
}

// Store is one network's directory of host-local leases.
type Store struct {
	Dir string `json:"dir"`
	// Bridge and Routed say how the host sees every holder of a lease: as a port
	// of this bridge, or by a route of its own. With neither, it cannot.
	Bridge string `json:"bridge,omitempty"`
	Routed bool   `json:"routed,omitempty"`
}

// Leases are addresses reserved in a store.
type Leases struct {
	Store
	Addresses []netip.Prefix `json:"addresses"`
}

// Delegate is a call to a third-party plugin, with all that its DEL needs.
type Delegate struct {
	Type string `json:"type"`
	// Path is CNI_PATH, and Args is CNI_ARGS.
	Path   string          `json:"path"`
	Args   string          `json:"args,omitempty"`
	Config json.RawMessage `json:"config"`
}

// HostLink is a link in the host's namespace. Names and indexes are reused, so
// its random hardware address is the mark that identifies it.
type HostLink struct {
	Name string `json:"name"`
	MAC  string `json:"mac"`
}

// Bridge is shared by a network, and outlives its attachments.
type Bridge struct {
	Name     string         `json:"name"`
	Promisc  bool           `json:"promisc,omitempty"`
	Gateways []netip.Prefix `json:"gateways,omitempty"`
	// OnConflict says what to do about other addresses on the bridge, except Siblings.
	OnConflict Conflict `json:"onConflict,omitempty"`
	// Siblings are the gateways of the network's other ranges.
	Siblings []netip.Prefix `json:"siblings,omitempty"`
}

// Conflict is a way to treat a bridge address that is in a gateway's way.
type Conflict string

// The ways. The zero value leaves the address beside the gateway.
const (
	Refuse  Conflict = "refuse"
	Replace Conflict = "replace"
)

// Veth is the container's interface and the bridge port at its other end.
type Veth struct {
	Host     HostLink `json:"host"`
	Bridge   Bridge   `json:"bridge"`
	Hairpin  bool     `json:"hairpin,omitempty"`
	Isolated bool     `json:"isolated,omitempty"`
	MTU      int      `json:"mtu,omitempty"`

	// The rest describes the container's end.
	MAC       string         `json:"mac"`
	Down      bool           `json:"down,omitempty"`
	DAD       bool           `json:"dad,omitempty"`
	Addresses []netip.Prefix `json:"addresses,omitempty"`
	Routes    []cni.Route    `json:"routes,omitempty"`
}

// Tuning is a change to the container's interface and namespace.
type Tuning struct {
	Sysctls map[kernel.Sysctl]string `json:"sysctls,omitempty"`
	// Index and MAC identify the interface as it was found.
	Index  int          `json:"index,omitempty"`
	MAC    string       `json:"mac,omitempty"`
	Wanted LinkSettings `json:"wanted,omitzero"`
	Before LinkSettings `json:"before,omitzero"`
}

// LinkSettings holds only the settings that are to change.
type LinkSettings struct {
	MAC      string `json:"mac,omitempty"`
	Promisc  *bool  `json:"promisc,omitempty"`
	MTU      int    `json:"mtu,omitempty"`
	Allmulti *bool  `json:"allmulti,omitempty"`
	TxQLen   *int   `json:"txQLen,omitempty"`
}

// Limit shapes the traffic of the host's end of a veth. Directions are as the
// container sees them.
type Limit struct {
	Link    HostLink `json:"link"`
	Ingress Bucket   `json:"ingress,omitzero"`
	Egress  Bucket   `json:"egress,omitzero"`
	// IFB is the device that queues egress traffic.
	IFB HostLink `json:"ifb,omitzero"`
}

// Bucket is a token bucket. The zero value is no limit.
type Bucket struct {
	BytesPerSecond uint64 `json:"bytesPerSecond"`
	BurstBytes     uint32 `json:"burstBytes"`
}

// Driver names the firewall back end that holds a part's rules.
type Driver string

// The drivers. The iptables driver serves two back ends.
const (
	NFT            Driver = "nft"
	IPTablesLegacy Driver = "iptables-legacy"
	IPTablesNFT    Driver = "iptables-nft"
)

// Firewall is what an attachment wants of the host's firewall.
type Firewall struct {
	Driver Driver `json:"driver"`
	// Masquerade lists addresses to hide from all but their own subnet.
	Masquerade []netip.Prefix `json:"masquerade,omitempty"`
	Ports      *Ports         `json:"ports,omitempty"`
	Forward    *Forward       `json:"forward,omitempty"`
	Isolation  *Isolation     `json:"isolation,omitempty"`
}

// Ports are published ports. The record holds a mapping only while its claim says so.
type Ports struct {
	// Targets has at most one entry for each family.
	Targets  []Target  `json:"targets"`
	Mappings []Mapping `json:"mappings"`
	SNAT     SNAT      `json:"snat,omitempty"`
	// Packets to masquerade get the mark MarkBit, or are sent to MarkChain if set.
	MarkBit   int    `json:"markBit"`
	MarkChain string `json:"markChain,omitempty"`
	// Localnet is the host link that needs route_localnet, for clients on 127.0.0.1.
	Localnet string `json:"localnet,omitempty"`
}

// SNAT says which clients of a published port are masqueraded.
type SNAT string

// The choices. The zero value masquerades none.
const (
	// SNATHairpin covers those whose replies would bypass the host: its loopback and the subnet.
	SNATHairpin SNAT = "hairpin"
	SNATAll     SNAT = "all"
)

// Target is the container's address for the mappings of one family.
type Target struct {
	Address netip.Prefix `json:"address"`
	// Conditions are extra match words, in the syntax of the part's driver.
	Conditions []string `json:"conditions,omitempty"`
}

// Mapping is one host port in one family. HostIP may be that family's wildcard.
type Mapping struct {
	Protocol      Protocol   `json:"protocol"`
	HostIP        netip.Addr `json:"hostIP"`
	HostPort      uint16     `json:"hostPort"`
	ContainerPort uint16     `json:"containerPort"`
}

func (m Mapping) String() string {
	return fmt.Sprintf("%s/%s", netip.AddrPortFrom(m.HostIP, m.HostPort), m.Protocol)
}

// Protocol is a transport protocol that has ports.
type Protocol string

// The protocols.
const (
	TCP  Protocol = "tcp"
	UDP  Protocol = "udp"
	SCTP Protocol = "sctp"
)

// Forward lets a container's traffic through a firewall that drops forwarded packets.
type Forward struct {
	Addresses []netip.Prefix `json:"addresses"`
	// AdminChain is the administrator's iptables chain. If empty, iptables is left alone.
	AdminChain string `json:"adminChain,omitempty"`
	// Always is a back end that gets the rules even if it drops nothing yet.
	Always Driver `json:"always,omitempty"`
	// Zone is the firewalld zone. If empty, firewalld is left alone.
	Zone string `json:"zone,omitempty"`
}

// Isolation drops traffic between this bridge and others that ask the same.
type Isolation struct {
	Bridge string `json:"bridge"`
	// Within also drops what the host would forward between the bridge's own ports.
	Within bool `json:"within,omitempty"`
}
