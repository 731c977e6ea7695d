// Package calico reads the objects in which Calico keeps a cluster's state. Its types have only the fields that are in use,
// so they are not for writing back.
package calico

import (
	"encoding/json"
	"maps"
	"net/netip"

	"github.com/cleatnet/cleat/internal/cluster/kube"
)

// Group and APIVersion are those of all Calico's stored kinds.
const (
	Group      = "crd.projectcalico.org"
	APIVersion = Group + "/v1"
)

// Path returns the API's path of a cluster-wide object, or with no name that of its collection.
func Path(resource, name string) string { return kube.Path("apis/"+APIVersion, "", resource, name) }

// Meta is an object's metadata.
type Meta struct {
	kube.Meta
	// Labels includes those that Calico's own API keeps in an annotation.
	Labels map[string]string
}

// UnmarshalJSON implements json.Unmarshaler.
func (m *Meta) UnmarshalJSON(text []byte) error {
	var stored struct {
		kube.Meta
		Labels      map[string]string
		Annotations struct {
			Metadata string `json:"projectcalico.org/metadata"`
		}
	}
	if err := json.Unmarshal(text, &stored); err != nil {
		return err
	}
	// Only Calico writes that annotation, and a damaged one must not stop the watch of a whole kind.
	var annotated struct{ Labels map[string]string }
	if _ = json.Unmarshal([]byte(stored.Annotations.Metadata), &annotated); stored.Labels == nil {
		stored.Labels = annotated.Labels
	}
	maps.Copy(stored.Labels, annotated.Labels)
	*m = Meta{stored.Meta, stored.Labels}
	return nil
}

// Object is a stored object with a view of its spec.
type Object[S any] struct {
	Meta Meta
	Spec S
	// Err says why the spec cannot be read. One such object must not hide the others of its kind.
	Err error
}

// Identity implements kube.Object.
func (o Object[S]) Identity() kube.Meta { return o.Meta.Meta }

// UnmarshalJSON implements json.Unmarshaler.
func (o *Object[S]) UnmarshalJSON(text []byte) error {
	var stored struct {
		Metadata Meta
		Spec     json.RawMessage
	}
	if err := json.Unmarshal(text, &stored); err != nil {
		return err
	} else if stored.Spec == nil {
		stored.Spec = []byte("{}")
	}
	o.Meta, o.Err = stored.Metadata, kube.UnmarshalValid(stored.Spec, &o.Spec)
	if pool, isPool := any(&o.Spec).(*Pool); isPool {
		pool.readState(text)
	}
	return nil
}

// CIDR is a network as Calico reads one: an address alone is a network of one, and host bits are ignored.
type CIDR struct{ netip.Prefix }

// UnmarshalText implements encoding.TextUnmarshaler.
func (c *CIDR) UnmarshalText(text []byte) error {
	if addr, err := netip.ParseAddr(string(text)); err == nil {
		c.Prefix = netip.PrefixFrom(addr, addr.BitLen())
		return nil
	}
	err := c.Prefix.UnmarshalText(text)
	c.Prefix = c.Masked()
	return err
}
