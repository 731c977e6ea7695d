package ledger

import (
	"encoding/json"
	"net/netip"

	"github.com/cleatnet/cleat/internal/cni"
)

// Group is the networks that one call of the runtime's gave a pod. Each member has a record of its own.
type Group struct {
	// Call is the runtime's, so that it can be made again when the pod's annotation changes.
	Call Delegate `json:"call"`
	// Annotation is the text that the members follow from.
	Annotation string `json:"annotation,omitempty"`
	// Unsettled says that a change was begun, and so they may follow from no text.
	Unsettled bool     `json:"unsettled,omitempty"`
	Members   []Member `json:"members"`
}

// Member is one network of a Group.
type Member struct {
	Key
	// Name is the one in the pod's status. A member with none is left out of that.
	Name string `json:"name,omitempty"`
	// Selection is the annotation's entry that asked for it, if any.
	Selection json.RawMessage `json:"wish,omitempty"`
	// List, Args and Capabilities are how it is run.
	List         json.RawMessage            `json:"list"`
	Args         [][2]string                `json:"args,omitempty"`
	Capabilities map[string]json.RawMessage `json:"capabilities,omitempty"`
	// Device is the one that it took of the pod's Resource, and DeviceInfo a file about that.
	Resource   string `json:"resource,omitempty"`
	Device     string `json:"device,omitempty"`
	DeviceInfo string `json:"deviceInfo,omitempty"`
	// Result is what its ADD answered, once it has.
	Result *cni.Result `json:"result,omitempty"`
}

// Group returns the record's, if it has one.
func (r *Record) Group() *Group {
	for _, step := range r.Steps {
		if step.Group != nil {
			return step.Group
		}
	}
	return nil
}

// APIAccess is how a plugin reaches the API server when no agent runs.
type APIAccess struct {
	Kubeconfig string `json:"kubeconfig,omitempty"`
	Server     string `json:"server,omitempty"`
	// Path is CNI_PATH, where cleatd is looked for.
	Path string `json:"path,omitempty"`
}

// Pooled is addresses from pools that the whole cluster shares, in Whereabouts' objects.
type Pooled struct {
	Access  APIAccess      `json:"access,omitzero"`
	Network string         `json:"network,omitempty"`
	Subnets []netip.Prefix `json:"subnets"`
	// Namespace and Addresses are known once they are drawn.
	Namespace string         `json:"namespace,omitempty"`
	Addresses []netip.Prefix `json:"addresses,omitempty"`
}

// Retraction is annotations to give the pod when the attachment ends, provided that it has others still.
// It is a courtesy, which is tried once.
type Retraction struct {
	Access   APIAccess         `json:"access,omitzero"`
	Values   map[string]string `json:"values"`
	Provided map[string]string `json:"provided"`
}
