package main

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
)

const unknown = "unknown"

// machine lists the hardware and versions that the figures depend on.
func machine(opts options, stolenPercent float64) string {
	cpu, err := procField("/proc/cpuinfo", "model name")
	if err != nil {
		cpu = unknown // Arm kernels name no model.
	}
	lines := []string{
		"- Kernel: " + says("uname", "-srm"),
		fmt.Sprintf("- CPU: %s, %d cores; %.0f%% of its busy time stolen by a hypervisor", cpu, runtime.NumCPU(), stolenPercent),
		"- Firewall tools: " + says("/usr/sbin/iptables", "--version") + ", " + says("/usr/sbin/nft", "--version"),
		"- Reference plugins: " + packageOf(filepath.Join(opts.reference, "bridge")),
	}
	if opts.netavark != "" {
		lines = append(lines, "- netavark: "+says(filepath.Join(opts.netavark, "netavark"), "--version"))
	}
	return strings.Join(lines, "\n")
}

// packageOf names the Debian package of a file. Debian's plugins do not know their own version.
func packageOf(path string) string {
	name, _, ok := strings.Cut(says("dpkg-query", "--search", path), ":")
	if !ok {
		return unknown
	}
	return says("dpkg-query", "--show", "--showformat=${Package} ${Version}", name)
}

func says(program string, args ...string) string {
	out, err := exec.Command(program, args...).Output()
	if err != nil {
		return unknown
	}
	return strings.TrimSpace(string(out))
}

// procField returns the first value of key in a file of "key: value" lines.
func procField(path, key string) (string, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return "", fmt.Errorf("find %s: %w", key, err)
	}
	for line := range strings.Lines(string(text)) {
		if name, value, _ := strings.Cut(line, ":"); strings.TrimSpace(name) == key {
			return strings.TrimSpace(value), nil
		}
	}
	return "", fmt.Errorf("%s has no %s", path, key)
}
