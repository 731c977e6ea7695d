// Package dhcp has the parts of DHCP that both programs need: the configuration's keys, and sending datagrams on an
// interface that has no address. The protocol itself is in agent/dhcplease/client, which only cleatd links.
package dhcp

import (
	"cmp"
	"fmt"
	"path/filepath"
	"slices"
	"strconv"

	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/ledger"
)

// DefaultSocket is where `dhcp daemon` listens.
const DefaultSocket = "/run/cni/dhcp.sock"

// The options that the keys set by themselves.
const (
	subnetMask, routers, hostName = 1, 3, 12
	requestList, clientID         = 55, 61

	maxOptionBytes = 255
	// maxOptionsBytes keeps a message within one Ethernet frame.
	maxOptionsBytes = 1200
)

var optionNames = map[string]uint8{
	"subnet-mask": subnetMask, "routers": routers, "host-name": hostName, "static-routes": 33,
	"vendor-class-identifier": 60, "dhcp-client-identifier": clientID, "user-class": 77, "classless-static-routes": 121,
}

// reserved lists the options that control the exchange, which a configuration may not set.
var reserved = []uint8{50, 52, 53, 54, requestList}

// Keys are the keys of a configuration's ipam object.
type Keys struct {
	Type             string `json:"type"`
	DaemonSocketPath string `json:"daemonSocketPath"`
	Provide          []struct {
		Option  string `json:"option"`
		Value   string `json:"value"`
		FromArg string `json:"fromArg"`
	} `json:"provide"`
	Request []struct {
		Option      string `json:"option"`
		SkipDefault bool   `json:"skipDefault"`
	} `json:"request"`
	Priority int `json:"priority"`
}

// Socket returns the path of the daemon's socket.
func (k Keys) Socket() string { return filepath.Clean(cmp.Or(k.DaemonSocketPath, DefaultSocket)) }

// Options returns the DHCP options to send to the server for an attachment. arg looks up a key of CNI_ARGS.
func (k Keys) Options(key ledger.Key, arg func(string) string) (map[uint8][]byte, error) {
	requested, err := k.requested()
	if err != nil {
		return nil, err
	}
	// A server identifies a client by this ID, so it must be exactly the same as the reference plugin's.
	id, name := "\x00"+key.ContainerID+"/"+key.Network+"/"+key.IfName, arg("K8S_POD_NAME")
	values := map[uint8]string{
		requestList: string(requested), clientID: id[:min(len(id), maxOptionBytes)], hostName: name[:min(len(name), maxOptionBytes)],
	}
	for i, provided := range k.Provide {
		at, value := fmt.Sprintf("ipam.provide[%d]", i), provided.Value
		if provided.FromArg != "" {
			value = cmp.Or(arg(provided.FromArg), value)
		}
		switch code, err := parseOption(at, provided.Option); {
		case err != nil:
			return nil, err
		case slices.Contains(reserved, code):
			return nil, cni.InvalidConfig.Errorf("%s.option: %d is the protocol's own; remove it", at, code)
		case len(value) > maxOptionBytes:
			return nil, cni.InvalidConfig.Errorf("%s: its value has %d bytes, and an option holds %d; shorten it",
				at, len(value), maxOptionBytes)
		case value != "" || code != clientID:
			values[code] = value
		}
	}
	options, size := map[uint8][]byte{}, 0
	for code, value := range values {
		if value != "" {
			options[code], size = []byte(value), size+2+len(value)
		}
	}
	if size > maxOptionsBytes {
		return nil, cni.InvalidConfig.Errorf("ipam.provide: the options take %d bytes, and a message has room for %d; send fewer",
			size, maxOptionsBytes)
	}
	return options, nil
}

func (k Keys) requested() (codes []uint8, _ error) {
	defaults := []uint8{routers, subnetMask}
	for i, requested := range k.Request {
		if requested.SkipDefault {
			if defaults = nil; requested.Option == "" {
				continue
			}
		}
		code, err := parseOption(fmt.Sprintf("ipam.request[%d]", i), requested.Option)
		if err != nil {
			return nil, err
		} else if !slices.Contains(codes, code) {
			codes = append(codes, code)
		}
	}
	return append(codes, slices.DeleteFunc(defaults, func(code uint8) bool { return slices.Contains(codes, code) })...), nil
}

func parseOption(at, text string) (uint8, error) {
	if code, named := optionNames[text]; named {
		return code, nil
	}
	code, err := strconv.ParseUint(text, 10, 8)
	if err != nil || code == 0 || code == 255 {
		return 0, cni.InvalidConfig.Errorf("%s.option: %.40q is neither a code from 1 to 254 nor a name such as host-name", at, text)
	}
	return uint8(code), nil
}
