// Package multinet decides which networks a pod gets, from Multus's
// configuration and annotations, and says what became of them. It changes no host.
package multinet

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"

	"github.com/cleatnet/cleat/internal/base/bom"
	"github.com/cleatnet/cleat/internal/cni"
)

// The annotations.
const (
	NetworksAnnotation = "k8s.v1.cni.cncf.io/networks"
	DefaultAnnotation  = "v1.multus-cni.io/default-network"
	StatusAnnotation   = "k8s.v1.cni.cncf.io/network-status"
)

// maxSelections limits the entries of an annotation. It is far above real use.
const maxSelections = 256

// Selection is one entry of an annotation.
type Selection struct {
	Name           string          `json:"name"`
	Namespace      string          `json:"namespace,omitempty"`
	Interface      string          `json:"interface,omitempty"`
	IPs            []string        `json:"ips,omitempty"`
	MAC            string          `json:"mac,omitempty"`
	InfinibandGUID string          `json:"infiniband-guid,omitempty"`
	PortMappings   []portMapping   `json:"portMappings,omitempty"`
	Bandwidth      *bandwidth      `json:"bandwidth,omitempty"`
	DeviceID       string          `json:"deviceID,omitempty"`
	CNIArgs        cni.Object      `json:"cni-args,omitempty"`
	DefaultRoute   *[]string       `json:"default-route,omitempty"`
	OldInterface   string          `json:"interfaceRequest,omitempty"`
	Claim          json.RawMessage `json:"ipam-claim-reference,omitempty"`
}

type portMapping struct {
	HostPort      uint16 `json:"hostPort"`
	ContainerPort uint16 `json:"containerPort"`
	Protocol      string `json:"protocol"`
	HostIP        string `json:"hostIP,omitempty"`
}

type bandwidth struct {
	IngressRate  uint64 `json:"ingressRate"`
	IngressBurst uint64 `json:"ingressBurst"`
	EgressRate   uint64 `json:"egressRate"`
	EgressBurst  uint64 `json:"egressBurst"`
}

// ParseSelections reads an annotation in either form. An entry with no namespace gets the one given.
func ParseSelections(annotation, text, namespace string) (selections []Selection, err error) {
	if text = strings.TrimSpace(bom.Trim(text)); strings.ContainsAny(text, `[{"`) {
		selections, err = decodeSelections(text)
	} else if text != "" {
		selections = splitSelections(text)
	}
	if len(selections) > maxSelections {
		err = fmt.Errorf("%d networks are more than the limit of %d", len(selections), maxSelections)
	}
	for i := range selections {
		selection := &selections[i]
		selection.Namespace = cmp.Or(selection.Namespace, namespace)
		selection.Interface = cmp.Or(selection.Interface, selection.OldInterface)
		selection.OldInterface = ""
		if fault := selection.validate(); fault != nil && err == nil {
			err = fmt.Errorf("entry %d: %w", i+1, fault)
		}
	}
	if err != nil {
		return nil, cni.InvalidConfig.Errorf("annotation %s: %w", annotation, err)
	}
	return selections, nil
}

func decodeSelections(text string) (selections []Selection, _ error) {
	var entries []json.RawMessage
	if err := json.Unmarshal([]byte(text), &entries); err != nil {
		return nil, fmt.Errorf(`it is neither names with commas nor a JSON list such as [{"name": "NAME"}]: %w`, err)
	}
	selections = make([]Selection, len(entries))
	for i, entry := range entries[:min(len(entries), maxSelections)] {
		err := json.Unmarshal(entry, &selections[i])
		if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
			return nil, fmt.Errorf("entry %d: %s cannot be a JSON %s", i+1, cmp.Or(wrong.Field, "the entry"), wrong.Value)
		} else if err != nil {
			return nil, fmt.Errorf("entry %d: %w", i+1, err)
		}
	}
	return selections, nil
}

func splitSelections(text string) (selections []Selection) {
	for entry := range strings.SplitSeq(text, ",") {
		name, ifName, _ := strings.Cut(entry, "@")
		namespace, rest, qualified := strings.Cut(name, "/")
		if !qualified {
			namespace, rest = "", name
		}
		selections = append(selections, Selection{Name: strings.TrimSpace(rest),
			Namespace: strings.TrimSpace(namespace), Interface: strings.TrimSpace(ifName)})
	}
	return selections
}

// objectName reports whether text could name an object of the API, and so is safe in a path.
func objectName(text string) bool {
	return text != "" && len(text) <= 253 && strings.Trim(text, "abcdefghijklmnopqrstuvwxyz0123456789-.") == "" &&
		strings.Trim(text, "-.") == text
}

func (w Selection) validate() error {
	const nameRule = "is not the name of an object; use lower-case letters, digits, '-' and '.'"
	mac, _ := net.ParseMAC(w.MAC)
	guid, _ := net.ParseMAC(w.InfinibandGUID)
	switch {
	case !objectName(w.Name):
		return fmt.Errorf("name: %.80q %s", w.Name, nameRule)
	case !objectName(w.Namespace):
		return fmt.Errorf("namespace: %.80q %s", w.Namespace, nameRule)
	case w.Interface != "" && (!cni.ValidLinkName(w.Interface) || w.Interface == "lo" || strings.Contains(w.Interface, "@")):
		return fmt.Errorf("interface: %.80q %s, and not be lo", w.Interface, cni.LinkNameRule)
	case w.MAC != "" && mac == nil:
		return fmt.Errorf("mac: %.80q is not a MAC address", w.MAC)
	case w.InfinibandGUID != "" && len(guid) != 8:
		return fmt.Errorf("infiniband-guid: %.80q is not eight bytes with colons", w.InfinibandGUID)
	}
	for _, text := range w.IPs {
		addr, addrErr := netip.ParseAddr(text)
		if _, err := netip.ParsePrefix(text); err != nil && (addrErr != nil || addr.Zone() != "") {
			return fmt.Errorf("ips: %.80q is not an address, with or without a prefix length", text)
		}
	}
	for i, mapping := range w.PortMappings {
		if mapping.HostPort == 0 || mapping.ContainerPort == 0 {
			return fmt.Errorf("portMappings[%d]: it needs hostPort and containerPort", i)
		}
		w.PortMappings[i].Protocol = strings.ToLower(cmp.Or(mapping.Protocol, "tcp"))
	}
	_, err := w.gateways()
	return err
}

// gateways returns the gateways that default-route names. An empty string names none, and 0.0.0.0 or :: stands for the link
// itself.
func (w Selection) gateways() (all []netip.Addr, _ error) {
	for _, text := range *cmp.Or(w.DefaultRoute, new([]string)) {
		gateway, err := netip.ParseAddr(text)
		if text == "" {
			continue
		} else if err != nil || gateway.Zone() != "" {
			return nil, fmt.Errorf("default-route: %.80q is not a gateway's address", text)
		} else if gateway = gateway.Unmap(); len(all) > 1 || len(all) == 1 && all[0].Is4() == gateway.Is4() {
			return nil, errors.New("default-route: it has two gateways of one family; keep one")
		}
		all = append(all, gateway)
	}
	return all, nil
}
