package ledger

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/cleatnet/cleat/internal/base/kernel"
)

// Format is the newest version of the records that this release reads. A change that an older release would misread, such
// as a new kind of part, must raise it.
const Format = 4

// format returns the version in which a record is written. The previous release cannot delete a container whose record is
// newer than it knows, so only a record with a part that it lacks gets the newest.
func (r *Record) format() int {
	if slices.ContainsFunc(r.Steps, func(step Step) bool { return step.Assigned != nil }) {
		return 4
	}
	return 3
}

// Key names an attachment.
type Key struct {
	Network     string `json:"network"`
	ContainerID string `json:"containerID"`
	IfName      string `json:"ifname"`
}

func (k Key) String() string {
	return fmt.Sprintf("%s of container %s on network %s", k.IfName, k.ContainerID, k.Network)
}

// Tag stands for a Key in file names, link names and rules, so that no text of
// a user's ever does. It also finds an attachment's things when its record is lost.
type Tag string

const tagBytes = 10

// Tag returns the key's tag.
func (k Key) Tag() Tag {
	sum := sha256.Sum256([]byte(k.Network + "\x00" + k.ContainerID + "\x00" + k.IfName))
	return Tag(hex.EncodeToString(sum[:tagBytes]))
}

// ParseTag reports whether text is a tag.
func ParseTag(text string) (Tag, bool) {
	return Tag(text), len(text) == 2*tagBytes && strings.Trim(text, "0123456789abcdef") == ""
}

// Pod is what the runtime said of the container, if anything.
type Pod struct {
	Namespace string `json:"namespace,omitempty"`
	Name      string `json:"name,omitempty"`
	UID       string `json:"uid,omitempty"`
}

// Same reports whether two sandboxes belong to one pod.
func (p Pod) Same(other Pod) bool {
	if p.UID != "" && other.UID != "" {
		return p.UID == other.UID
	}
	return p.Name != "" && p.Name == other.Name && p.Namespace == other.Namespace
}

func (p Pod) String() string { return strings.TrimPrefix(p.Namespace+"/"+p.Name, "/") }

// Sandbox is the container's network namespace.
type Sandbox struct {
	// Path is where it was at ADD. What is there now may be anything.
	Path string             `json:"path"`
	ID   kernel.NamespaceID `json:"id"`
	kernel.Identity
}

// Same reports whether the two may be one namespace. False is certain, while true may rest on numbers that the kernel
// reuses.
func (s Sandbox) Same(other Sandbox) bool { return s.ID == other.ID && s.Matches(other.Identity) }

// Record is all that Cleat has made, or is about to make, for one attachment.
type Record struct {
	Format int `json:"format"`
	Key
	Pod Pod `json:"pod,omitzero"`
	// Parent is set for a member of a Group.
	Parent  *Key      `json:"head,omitempty"`
	Created time.Time `json:"created"`
	// Began and Saved order records within a boot, whatever becomes of the date. Both are zero in a record that lacks
	// them.
	Began Uptime `json:"began,omitempty"`
	Saved Uptime `json:"saved,omitempty"`
	// Epoch is when, and from which namespace, the record was made. Sandbox.ID
	// means something only to that namespace.
	Epoch Epoch `json:"epoch"`
	// Sandbox is nil when an address was leased to something with no namespace.
	Sandbox *Sandbox `json:"sandbox,omitempty"`
	Steps   []Step   `json:"steps"`
}

// Step is one plugin's share of a record.
type Step struct {
	Plugin string `json:"plugin"`
	// Done is false while the parts are being made, and after a failed removal.
	Done bool `json:"done"`
	// Failed is when its removal last failed.
	Failed time.Time `json:"failed,omitzero"`
	Parts
}

func (r *Record) String() string {
	if r.Pod.Name == "" {
		return r.Key.String()
	}
	return fmt.Sprintf("pod %q (%s)", r.Pod, r.Key)
}

// Follows reports whether the record was begun after another.
func (r *Record) Follows(other *Record) bool {
	if r.Epoch.Boot == other.Epoch.Boot && r.Began != other.Began {
		return r.Began > other.Began
	}
	return r.Created.After(other.Created)
}

// Veth returns the attachment's link, if Cleat made it.
func (r *Record) Veth() *Veth {
	for _, step := range r.Steps {
		if step.Veth != nil {
			return step.Veth
		}
	}
	return nil
}

// Sublink returns the attachment's interface, if Cleat made it and it has no end on the host.
func (r *Record) Sublink() *Sublink {
	for _, step := range r.Steps {
		if step.Sublink != nil {
			return step.Sublink
		}
	}
	return nil
}

// Device returns the host's device that was moved into the container, if any.
func (r *Record) Device() *Device {
	if sub := r.Sublink(); sub != nil {
		return sub.Device
	}
	return nil
}

// Leases returns the attachment's leases, if Cleat's host-local gave them.
func (r *Record) Leases() *Leases {
	for _, step := range r.Steps {
		if step.Leases != nil {
			return step.Leases
		}
	}
	return nil
}

// Firewalls returns the attachment's firewall parts.
func (r *Record) Firewalls() (parts []Firewall) {
	for _, step := range r.Steps {
		if step.Firewall != nil {
			parts = append(parts, *step.Firewall)
		}
	}
	return parts
}

// Has reports whether addr is one of the container's Addresses.
func (r *Record) Has(addr netip.Addr) bool {
	return slices.ContainsFunc(r.Addresses(), func(p netip.Prefix) bool { return p.Addr() == addr })
}

// Addresses returns the container's addresses, as far as any part knows them.
func (r *Record) Addresses() []netip.Prefix {
	if veth := r.Veth(); veth != nil {
		return veth.Addresses
	}
	for _, step := range r.Steps {
		switch {
		case step.Sublink != nil:
			return step.Sublink.Addresses
		case step.Pooled != nil:
			return step.Pooled.Addresses
		case step.Assigned != nil:
			return step.Assigned.Addresses
		case step.DHCP != nil:
			return step.DHCP.Addresses()
		}
	}
	if leases := r.Leases(); leases != nil {
		return leases.Addresses
	}
	var addresses []netip.Prefix
	for _, step := range r.Steps {
		if rules := step.Firewall; rules != nil && rules.Forward != nil {
			return rules.Forward.Addresses
		} else if rules != nil && rules.Ports != nil {
			for _, target := range rules.Ports.Targets {
				addresses = append(addresses, target.Address)
			}
		}
	}
	return addresses
}
