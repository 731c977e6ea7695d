package plugin

import (
	"cmp"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"

	spec "github.com/containernetworking/cni/pkg/types"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

const pciDevices, auxiliaryDevices = "/sys/bus/pci/devices", "/sys/bus/auxiliary/devices"

type hostDevice struct {
	Device     string   `json:"device"`
	HWAddr     string   `json:"hwaddr"`
	KernelPath string   `json:"kernelpath"`
	PCIBusID   string   `json:"pciBusID"`
	DPDKMode   bool     `json:"DPDKMode"`
	DNS        spec.DNS `json:"dns"`
	sublink

	// selector is the key that counts, and dir the device's place in sysfs if that is how it is known.
	selector setting
	dir      string
}

func deviceSource(c *call) attach.Source {
	var keys struct {
		Device, HWAddr, PCIBusID string
		RuntimeConfig            struct{ DeviceID string }
	}
	_ = c.decode(&keys) // A key of the wrong type is left out.
	source := ipamSource(c)
	source.Device = &ledger.Device{
		Name: keys.Device, Bus: cmp.Or(keys.RuntimeConfig.DeviceID, keys.PCIBusID), Settings: ledger.LinkSettings{MAC: keys.HWAddr},
	}
	return source
}

func (d *hostDevice) prepare(c *call) error {
	for _, d.selector = range []setting{
		{"device", d.Device}, {"hwaddr", d.HWAddr}, {"kernelpath", d.KernelPath},
		{"runtimeConfig.deviceID", c.RuntimeConfig.DeviceID}, {"pciBusID", d.PCIBusID},
	} {
		if d.selector.value != "" {
			break
		}
	}
	return cmp.Or(d.prepareSelector(c), d.describe(c, ledger.Sublink{Kind: ledger.HostDevice}, d.DNS), d.addresses.requireFor(c.version))
}

func (d *hostDevice) prepareSelector(c *call) error {
	switch key, value := d.selector.key, d.selector.value; {
	case value == "" && c.forContainer():
		return invalid("device", "it is missing; set it, or hwaddr, kernelpath or pciBusID, or have the runtime send deviceID")
	case value == "":
	case key == "device":
		if !cni.ValidAltName(value) {
			return invalid(key, "%.80q %s", value, cni.AltNameRule)
		}
	case key == "hwaddr":
		mac, err := net.ParseMAC(value)
		if d.HWAddr = mac.String(); err != nil {
			return invalid(key, "%.80q is not a hardware address such as 02:42:0a:58:00:02", value)
		}
	case key == "kernelpath":
		if d.dir = filepath.Clean(value); !strings.HasPrefix(d.dir, "/sys/devices/") {
			return invalid(key, "%.200q is not a path under /sys/devices", value)
		}
	case !filepath.IsLocal(value) || strings.Contains(value, "/"):
		return invalid(key, "%.80q is not a bus address such as 0000:3b:00.1", value)
	default:
		d.dir = filepath.Join(pciDevices, strings.ToLower(value))
		if _, err := os.Stat(d.dir); err != nil && key != "pciBusID" {
			d.dir = filepath.Join(auxiliaryDevices, value)
		}
	}
	return nil
}

// inUserSpace reports whether a program drives the device itself, so that it has no link.
func (d *hostDevice) inUserSpace() bool {
	driver, _ := os.Readlink(filepath.Join(d.dir, "driver"))
	return d.DPDKMode || strings.HasPrefix(d.dir, pciDevices) && slices.Contains([]string{"vfio-pci", "uio_pci_generic", "igb_uio"}, filepath.Base(driver))
}

// linkName returns "" if the host has no such link.
func (d *hostDevice) linkName() (string, error) {
	switch d.selector.key {
	case "device":
		return d.Device, nil
	case "hwaddr":
		return link.DeviceWithMAC(d.HWAddr)
	}
	virtio, _ := filepath.Glob(filepath.Join(d.dir, "virtio*"))
	for _, dir := range append([]string{d.dir}, virtio...) {
		if names, _ := os.ReadDir(filepath.Join(dir, "net")); len(names) > 0 {
			return names[0].Name(), nil
		}
	}
	return "", nil
}

func (d *hostDevice) find(engine *attach.Engine) (device *ledger.Device, _ error) {
	name, err := d.linkName()
	if name != "" && err == nil {
		device, err = link.DescribeDevice(name)
	}
	if device != nil || err != nil {
		return device, err
	}
	for _, record := range engine.DeviceOwners() {
		if moved := record.Device(); moved.Name == name || moved.Settings.MAC == d.HWAddr && d.HWAddr != "" ||
			moved.Bus == filepath.Base(d.dir) {
			return nil, invalid(d.selector.key, "%s has been moved to %s, and can be in one container at a time", moved.Name, record)
		}
	}
	return nil, invalid(d.selector.key, "the host has no link for %.200q; see that it is there, has a driver and is in no other container",
		d.selector.value)
}

func (d *hostDevice) add(c *call, a *attach.Attachment) (result cni.Result, err error) {
	if d.inUserSpace() {
		result, err = d.addresses.add(c, a)
		onInterface(&result, 0)
		result.Interfaces = []cni.Interface{{Name: c.key.IfName, Sandbox: c.netns}}
		return withDNS(result, d.DNS), err
	}
	a.ReapDeviceOwners()
	if d.part.Device, err = d.find(a.Engine); err != nil {
		return result, err
	}
	return d.sublink.add(c, a)
}

func (d *hostDevice) check(c *call, ns *kernel.Namespace, recorded bool) error {
	if d.inUserSpace() {
		return d.addresses.check(c, ns, recorded)
	}
	return d.sublink.check(c, ns, recorded)
}
