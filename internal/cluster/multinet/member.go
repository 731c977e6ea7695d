package multinet

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/cni/conflist"
	"github.com/cleatnet/cleat/internal/ledger"
)

const deviceInfoDir = "/var/run/k8s.cni.cncf.io/devinfo"

// Sandbox is what the runtime's call says, and what the members so far have taken.
type Sandbox struct {
	ContainerID, IfName string
	Args                [][2]string
	RuntimeConfig       cni.Object
	// Devices returns the IDs of the pod's devices, by resource.
	Devices func() (map[string][]string, error)
	Members []ledger.Member
	// Reserved are interface names that later selections ask for.
	Reserved []string
}

// Add makes a network the next member.
func (s *Sandbox) Add(network Network) error {
	if network.List.IsMultus() {
		return cni.InvalidConfig.Errorf("network %s: type: it leads back to multus; name a network that makes an interface",
			network.Name)
	}
	selection := *cmp.Or(network.Selection, new(Selection))
	ifName, err := s.nameFor(selection)
	if err != nil {
		return err
	}
	member := ledger.Member{Key: ledger.Key{Network: network.List.Name, ContainerID: s.ContainerID, IfName: ifName},
		Name: network.Name, Resource: network.Resource, Device: selection.DeviceID}
	if network.Selection != nil {
		member.Selection = cni.JSON(selection)
	}
	if network.Resource != "" {
		if member.Device, err = s.takeDevice(network); err != nil {
			return err
		}
	}
	if member.Device != "" ||
		slices.ContainsFunc(network.List.Plugins, func(p conflist.Plugin) bool { return p.Capabilities["CNIDeviceInfoFile"] }) {
		member.DeviceInfo = filepath.Join(deviceInfoDir, "cni", flat(network.Name+"-"+s.ContainerID+"_"+ifName))
	}
	member.Args = s.argsFor(selection)
	member.Capabilities = s.capabilitiesFor(selection, member)
	member.List = cni.JSON(amended(network.List, selection, member.Device))
	s.Members = append(s.Members, member)
	return nil
}

func flat(name string) string { return strings.ReplaceAll(name, "/", "-") }

// DeviceInfoOf returns the file in which a device plugin may describe a device.
func DeviceInfoOf(resource, id string) string {
	return filepath.Join(deviceInfoDir, "dp", flat(resource+"-"+id+"-device.json"))
}

// nameFor names an interface after its position among the members, or after the next number that is free.
func (s *Sandbox) nameFor(selection Selection) (string, error) {
	taken := func(name string) bool {
		return slices.ContainsFunc(s.Members, func(m ledger.Member) bool { return m.IfName == name })
	}
	switch {
	case len(s.Members) == 0:
		return s.IfName, nil
	case selection.Interface != "" && taken(selection.Interface):
		return "", cni.InvalidConfig.Errorf("annotation %s: interface: the pod has a %s already; give %s another name",
			NetworksAnnotation, selection.Interface, selection.Name)
	case selection.Interface != "":
		return selection.Interface, nil
	}
	named := slices.DeleteFunc(slices.Clone(s.Members), func(m ledger.Member) bool { return m.Name == "" })
	for position := len(named); ; position++ {
		if name := fmt.Sprint("net", position); !taken(name) && !slices.Contains(s.Reserved, name) {
			return name, nil
		}
	}
}

func (s *Sandbox) takeDevice(network Network) (string, error) {
	devices, err := s.Devices()
	if err != nil {
		return "", err
	}
	for _, id := range devices[network.Resource] {
		if !slices.ContainsFunc(s.Members, func(m ledger.Member) bool { return m.Device == id && m.Resource == network.Resource }) {
			return id, nil
		}
	}
	return "", cni.InvalidConfig.Errorf("network %s needs a device of %s, and the pod's %d are taken; raise that in its resources.limits",
		network.Name, network.Resource, len(devices[network.Resource]))
}

func (s *Sandbox) argsFor(selection Selection) [][2]string {
	args := slices.DeleteFunc(slices.Clone(s.Args), func(arg [2]string) bool {
		// What the runtime asks of the default interface is not for the others.
		return arg[0] == "IgnoreUnknown" || arg[0] == "IP" && (len(s.Members) > 0 || selection.IPs != nil) ||
			arg[0] == "MAC" && (len(s.Members) > 0 || selection.MAC != "")
	})
	args = append([][2]string{{"IgnoreUnknown", "true"}}, args...)
	if len(selection.IPs) > 0 {
		args = append(args, [2]string{"IP", strings.Join(selection.IPs, ",")})
	}
	if selection.MAC != "" {
		args = append(args, [2]string{"MAC", selection.MAC})
	}
	return args
}

func (s *Sandbox) capabilitiesFor(selection Selection, member ledger.Member) map[string]json.RawMessage {
	values := s.RuntimeConfig.Clone()
	if len(s.Members) > 0 {
		values.Delete("ips", "mac", "ipRanges", "deviceID", "infinibandGUID")
	}
	if HasPortNetwork(s.Members) {
		values.Delete("portMappings")
	}
	for name, value := range map[string]json.RawMessage{
		"ips": cni.JSON(selection.IPs), "mac": cni.JSON(selection.MAC), "infinibandGUID": cni.JSON(selection.InfinibandGUID),
		"portMappings": cni.JSON(selection.PortMappings),
		"bandwidth":    cni.JSON(selection.Bandwidth), "deviceID": cni.JSON(member.Device),
		"CNIDeviceInfoFile": cni.JSON(member.DeviceInfo),
	} {
		if !slices.Contains([]string{"null", `""`, "[]"}, string(value)) {
			values.Set(name, value)
		}
	}
	return values
}

// pastHost are the plugins whose interface has no end on the host, which therefore usually cannot forward ports to it.
var pastHost = []string{"macvlan", "ipvlan", "vlan", "host-device", "sriov", "ib-sriov", "macvtap", "ipoib", "tap", "dummy"}

// HasPortNetwork reports whether one of the members is the network for the runtime's host ports. That is the default network,
// unless its interface has no end on the host. Then it is the first other network that has such an end and takes ports.
func HasPortNetwork(members []ledger.Member) bool {
	for i, member := range members {
		list, err := conflist.Parse(member.List)
		if err != nil || member.Name == "" && i > 0 || len(list.Plugins) == 0 || slices.Contains(pastHost, list.Plugins[0].Type) {
			continue
		}
		takesPorts := slices.ContainsFunc(list.Plugins, func(p conflist.Plugin) bool { return p.Capabilities["portMappings"] })
		if i == 0 || takesPorts && bytes.Equal(member.Capabilities["portMappings"], members[0].Capabilities["portMappings"]) {
			return true
		}
	}
	return false
}

// amended returns the list with the selection's cni-args and the device's ID added to each plugin.
func amended(list *conflist.List, selection Selection, device string) *conflist.List {
	if len(selection.CNIArgs) == 0 && device == "" {
		return list
	}
	result := *list
	result.Plugins = slices.Clone(list.Plugins)
	for i, plugin := range result.Plugins {
		var keys cni.Object
		_ = json.Unmarshal(plugin.Raw, &keys) // It has been parsed before.
		if len(selection.CNIArgs) > 0 {
			args := keys.Child("args")
			own := args.Child("cni")
			for _, name := range slices.Sorted(maps.Keys(selection.CNIArgs)) {
				own.Set(name, selection.CNIArgs[name])
			}
			args.Set("cni", own)
			keys.Set("args", args)
		}
		if device != "" {
			keys.Set("deviceID", device)
			keys.Set("pciBusID", device)
		}
		result.Plugins[i].Raw = cni.JSON(keys)
	}
	return &result
}
