package migrate

import (
	"net"
	"net/netip"
	"os"
	"time"

	"github.com/cleatnet/cleat/internal/cni/resultcache"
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
	for _, dir := range []string{resultcache.RuntimeDir, "/var/lib/cni/cache/results"} {
		for path, entry := range resultcache.All(dir) {
			result, resultErr := entry.DecodeResult()
			info, err := os.Lstat(path)
			if err != nil || resultErr != nil || len(result.IPs) == 0 {
				continue
			}
			given := Given{Time: info.ModTime()}
			for _, ip := range result.IPs {
				given.Addresses = append(given.Addresses, ip.Address.Addr())
			}
			var links []string
			for _, in := range result.Interfaces {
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
