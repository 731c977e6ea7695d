package cni

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/containernetworking/cni/pkg/types/create"
)

// Result is what ADD answers, in the newest version's shape.
type Result struct {
	Version    Version     `json:"cniVersion"`
	Interfaces []Interface `json:"interfaces,omitempty"`
	IPs        []IP        `json:"ips,omitempty"`
	Routes     []Route     `json:"routes,omitempty"`
	DNS        types.DNS   `json:"dns,omitzero"`
}

// Interface is a link. Sandbox is empty for one on the host.
type Interface struct {
	Name       string `json:"name"`
	MAC        string `json:"mac,omitempty"`
	MTU        int    `json:"mtu,omitempty"`
	Sandbox    string `json:"sandbox,omitempty"`
	SocketPath string `json:"socketPath,omitempty"`
	PCIID      string `json:"pciID,omitempty"`
}

// IP is an address with the length of its subnet.
type IP struct {
	Interface *int         `json:"interface,omitempty"`
	Address   netip.Prefix `json:"address"`
	Gateway   netip.Addr   `json:"gateway,omitzero"`
}

// Route is a route inside the container. For Table and Scope, zero differs from absent.
type Route struct {
	Dst      netip.Prefix `json:"dst"`
	Gateway  netip.Addr   `json:"gw,omitzero"`
	MTU      int          `json:"mtu,omitempty"`
	AdvMSS   int          `json:"advmss,omitempty"`
	Priority int          `json:"priority,omitempty"`
	Table    *int         `json:"table,omitempty"`
	Scope    *int         `json:"scope,omitempty"`
}

// Addresses returns the addresses of the container's interface ifName, with
// those that name no interface.
func (r Result) Addresses(ifName string) []netip.Prefix {
	var addresses []netip.Prefix
	for _, ip := range r.IPs {
		if i := ip.Interface; i != nil && *i >= 0 && *i < len(r.Interfaces) {
			if link := r.Interfaces[*i]; link.Name != ifName || link.Sandbox == "" {
				continue
			}
		}
		addresses = append(addresses, ip.Address)
	}
	return addresses
}

// DecodeResult reads a result of any version. If the result names no version, it is read as version assumed.
func DecodeResult(data []byte, assumed Version) (Result, error) {
	var result Result
	if err := json.Unmarshal(data, &result); err != nil {
		return Result{}, err
	}
	// From 0.3.0 on, each shape is a subset of the newest.
	if version := cmp.Or(result.Version, assumed); version.Before("0.3.0") {
		relabelled, err := withVersion(data, version)
		if err != nil {
			return Result{}, err
		}
		if data, err = convert(relabelled, version, Newest); err != nil {
			return Result{}, err
		}
		if err := json.Unmarshal(data, &result); err != nil {
			return Result{}, err
		}
	}
	for i, ip := range result.IPs {
		if !ip.Address.IsValid() {
			return Result{}, fmt.Errorf("ips[%d] has no address", i)
		} else if err := plain(ip.Address.Addr(), ip.Gateway); err != nil {
			return Result{}, fmt.Errorf("ips[%d]: %w", i, err)
		}
	}
	for i, route := range result.Routes {
		if !route.Dst.IsValid() {
			return Result{}, fmt.Errorf("routes[%d] has no dst", i)
		} else if err := plain(route.Dst.Addr(), route.Gateway); err != nil {
			return Result{}, fmt.Errorf("routes[%d]: %w", i, err)
		}
	}
	return result, nil
}

// plain refuses IPv4-mapped and zoned addresses, which netip accepts but no rule or runtime could use.
func plain(addrs ...netip.Addr) error {
	for _, addr := range addrs {
		if addr.Is4In6() || addr.Zone() != "" {
			return fmt.Errorf("%.80q is not a plain IPv4 or IPv6 address", addr)
		}
	}
	return nil
}

func withVersion(data []byte, version Version) ([]byte, error) {
	var fields map[string]json.RawMessage
	if err := json.Unmarshal(data, &fields); err != nil {
		return nil, err
	}
	if fields == nil {
		return nil, errors.New("the result is null")
	}
	fields["cniVersion"] = fmt.Appendf(nil, "%q", version)
	return json.Marshal(fields)
}

// Encode writes the result in a version's shape.
func (r Result) Encode(version Version) ([]byte, error) {
	if !version.Before("1.0.0") {
		r.Version = version
		return json.Marshal(r)
	}
	r.Version = Newest
	data, err := json.Marshal(r)
	if err != nil {
		return nil, err
	}
	return convert(data, Newest, version)
}

func convert(data []byte, from, to Version) ([]byte, error) {
	result, err := create.Create(string(from), data)
	if err == nil {
		result, err = result.GetAsVersion(string(to))
	}
	if err != nil {
		return nil, IncompatibleVersion.Errorf("convert a result from cniVersion %s to %s: %w", from, to, err)
	}
	return json.Marshal(result)
}
