package agentapi

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"time"

	"github.com/cleatnet/cleat/internal/base/ipproto"
)

// The requests about NetworkPolicy.
const (
	// Admit takes the ledger.Tag of a recorded veth, and succeeds once its rules are in the kernel.
	// With no tag, it only says whether the agent could admit a pod now.
	Admit Op = "admit"
	// AdmitInterfaces takes the ledger.Key of a recorded network group, and succeeds once its members' rules are in the kernel.
	AdmitInterfaces Op = "admit-interfaces"
	// Explain takes a Question, and is answered with an Explanation for each family that the ends share, and each endpoint.
	Explain Op = "explain"
	// ListDrops takes a DropsRequest, and is answered with Drops.
	ListDrops Op = "drops"
)

// Question is about a connection. Each end is an address, NAMESPACE/POD, or a pod in "default". To can also name a Service,
// or be a DNS name.
type Question struct {
	From     string       `json:"from"`
	To       string       `json:"to"`
	Protocol ipproto.Name `json:"protocol"`
	Port     uint16       `json:"port"`
	// SourcePort is zero for any that a client could get.
	SourcePort uint16 `json:"sourcePort,omitempty"`
	// ICMPType is nil for an echo request.
	ICMPType *uint8 `json:"icmpType,omitempty"`
	ICMPCode uint8  `json:"icmpCode,omitempty"`
	// Network is a secondary network, as [NAMESPACE/]NAME.
	Network string `json:"network,omitempty"`
	// Proposed has whole objects of policies. The answer is as if they had been applied, and none of them were on trial.
	Proposed []json.RawMessage `json:"proposed,omitempty"`
}

// Between returns the connection that it asks about, between two of its ends.
func (q Question) Between(from, to End) Flow {
	flow := Flow{From: from, To: to, Protocol: q.Protocol, Port: q.Port, SourcePort: q.SourcePort}
	switch {
	case q.Protocol != "icmp":
	case q.ICMPType != nil:
		flow.ICMPType, flow.ICMPCode = *q.ICMPType, q.ICMPCode
	case from.Address.Is4():
		flow.ICMPType = 8
	default:
		flow.ICMPType = 128
	}
	return flow
}

// End is one end of a connection.
type End struct {
	Address netip.Addr `json:"address"`
	Pod     string     `json:"pod,omitempty"`
	// Name is the DNS name under which the client has the address. Address is zero if the client has yet to ask for it.
	Name string `json:"name,omitempty"`
}

func (e End) String() string {
	switch {
	case e.Name != "" && !e.Address.IsValid():
		return e.Name
	case e.Name != "" && e.Pod != "":
		return fmt.Sprintf("%s (%s, %s)", e.Name, e.Pod, e.Address)
	case e.Name == "" && e.Pod == "":
		return e.Address.String()
	}
	return fmt.Sprintf("%s (%s)", e.Name+e.Pod, e.Address)
}

// Flow is a connection as its first packet has it, after any Service's translation.
type Flow struct {
	From       End          `json:"from"`
	To         End          `json:"to"`
	Protocol   ipproto.Name `json:"protocol"`
	Port       uint16       `json:"port,omitempty"`
	SourcePort uint16       `json:"sourcePort,omitempty"`
	ICMPType   uint8        `json:"icmpType,omitempty"`
	ICMPCode   uint8        `json:"icmpCode,omitempty"`
	// Network is the secondary network that it is on, if any.
	Network string `json:"network,omitempty"`
}

// Ruling is the decision of the policies on one side of a connection.
type Ruling struct {
	Allowed bool   `json:"allowed"`
	Reason  string `json:"reason"`
	Decider
	// Trial is what the decision would be if the policies on trial were enforced. It is nil unless that differs.
	Trial *Ruling `json:"trial,omitempty"`
}

// HostRuling is the decision of a node's host endpoint about a connection that arrives or leaves there.
type HostRuling struct {
	Node         string `json:"node"`
	HostEndpoint string `json:"hostEndpoint,omitempty"`
	// Stage is untracked, pre-dnat, host or forward.
	Stage     string `json:"stage,omitempty"`
	Direction string `json:"direction"`
	Ruling
}

// Decider names what has decided about a connection.
type Decider struct {
	// Policy and Rule name the rule that allows or denies it, if any does. Rules count from 1, and may have a name.
	Policy   string `json:"policy,omitempty"`
	Rule     int    `json:"rule,omitempty"`
	RuleName string `json:"ruleName,omitempty"`
	// Isolating are the policies that select the pod in this direction, and deny whatever none of their rules allows.
	Isolating []string `json:"isolating,omitempty"`
}

// Explanation is the answer for one family, and one endpoint.
type Explanation struct {
	Flow
	Allowed bool   `json:"allowed"`
	Egress  Ruling `json:"egress"`
	Ingress Ruling `json:"ingress"`
	// Hosts has the rulings of the host endpoints on its way, in order.
	Hosts []HostRuling `json:"hosts,omitempty"`
	// Audit says that this node lets through what is denied.
	Audit bool `json:"audit,omitempty"`
	// Via names the Service or host port that leads to To, and Masqueraded is the source that To then sees, if that is not From.
	Via         string     `json:"via,omitempty"`
	Masqueraded netip.Addr `json:"masqueraded,omitzero"`
	// Doubt says why To may be a Service's address after all. Allowed is then false.
	Doubt string `json:"doubt,omitempty"`
	// Note says what the answer for a DNS name rests on, if not on the client's own lookup.
	Note string `json:"note,omitempty"`
	// Contact says how current the policies are.
	Contact *Contact `json:"contact,omitempty"`
}

// DropsRequest asks for the drops after a serial number. With Wait, the answer waits until there is at least one.
type DropsRequest struct {
	After int64 `json:"after"`
	Wait  bool  `json:"wait"`
}

// Drop is a packet that was denied.
type Drop struct {
	Serial int64     `json:"serial"`
	Time   time.Time `json:"time"`
	Flow
	// Reason is ingress, egress, forged or pod_to_host.
	Reason string `json:"reason"`
	// HostEndpoint and Stage are as in a HostRuling, if it was no pod's policy that denied it.
	HostEndpoint string `json:"hostEndpoint,omitempty"`
	Stage        string `json:"stage,omitempty"`
	Decider
	// Audit says that it was let through all the same. So does Trial, which says that only policies on trial deny it.
	Audit bool `json:"audit,omitempty"`
	Trial bool `json:"trial,omitempty"`
}
