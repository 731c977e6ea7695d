package migrate

import (
	"encoding/json"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"time"

	"github.com/cleatnet/cleat/internal/cni"
)

// Given is what a plugin's ADD gave a container.
type Given struct {
	Addresses []netip.Addr
	// MAC is nil if the result has none.
	MAC  net.HardwareAddr
	Time time.Time
}

// GivenByLink returns the latest result in the runtimes' caches for each link of the host's that one names. A container cannot change those.
func GivenByLink() map[string]Given {
	all := map[string]Given{}
	// The second is cri-dockerd's.
	for _, dir := range []string{"/var/lib/cni/results", "/var/lib/cni/cache/results"} {
		files, _ := os.ReadDir(dir)
		for _, file := range files {
			var entry struct{ Result cni.Result }
			data, _ := os.ReadFile(filepath.Join(dir, file.Name()))
			info, err := file.Info()
			if err != nil || json.Unmarshal(data, &entry) != nil || len(entry.Result.IPs) == 0 {
				continue
			}
			given := Given{Time: info.ModTime()}
			for _, ip := range entry.Result.IPs {
				given.Addresses = append(given.Addresses, ip.Address.Addr())
			}
			var links []string
			for _, in := range entry.Result.Interfaces {
				if in.Sandbox == "" {
					links = append(links, in.Name)
				} else if given.MAC == nil {
					given.MAC, _ = net.ParseMAC(in.MAC)
				}
			}
			for _, name := range links {
				if all[name].Time.Before(given.Time) {
					all[name] = given
				}
			}
		}
	}
	return all
}
