package kernel

import (
	"fmt"
	"os"
	"strings"
)

// Sysctl is a path below /proc/sys. Those under net/ belong to the namespace
// of the calling thread.
type Sysctl string

// LinkSysctl names a setting of one link, for the family "ipv4" or "ipv6".
func LinkSysctl(family, link, setting string) Sysctl {
	return Sysctl("net/" + family + "/conf/" + link + "/" + setting)
}

// Get returns the value, with each run of white space as one space.
func (s Sysctl) Get() (string, error) {
	data, err := os.ReadFile("/proc/sys/" + string(s))
	if err != nil {
		return "", fmt.Errorf("read sysctl: %w", err)
	}
	return strings.Join(strings.Fields(string(data)), " "), nil
}

// Set writes the value.
func (s Sysctl) Set(value string) error {
	if err := os.WriteFile("/proc/sys/"+string(s), []byte(value), 0); err != nil {
		return fmt.Errorf("set sysctl to %q: %w", value, err)
	}
	return nil
}

// Ensure writes the value unless it is set already. Rewriting a forwarding
// switch would reset that setting on every link.
func (s Sysctl) Ensure(value string) error {
	if current, err := s.Get(); err == nil && current == value {
		return nil
	}
	return s.Set(value)
}
