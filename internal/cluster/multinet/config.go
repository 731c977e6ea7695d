package multinet

import (
	"cmp"
	"encoding/json"
	"os"
	"strings"
)

// Config is the keys of the multus plugin that say which networks there are.
type Config struct {
	Delegates             []json.RawMessage `json:"delegates"`
	ClusterNetwork        string            `json:"clusterNetwork"`
	DefaultNetworks       []string          `json:"defaultNetworks"`
	SystemNamespaces      []string          `json:"systemNamespaces"`
	MultusNamespace       string            `json:"multusNamespace"`
	ConfDir               string            `json:"confDir"`
	NamespaceIsolation    bool              `json:"namespaceIsolation"`
	GlobalNamespaces      string            `json:"globalNamespaces"`
	AuxiliaryCNIChainName string            `json:"auxiliaryCNIChainName"`
}

func (c Config) namespace() string { return cmp.Or(c.MultusNamespace, "kube-system") }

func (c Config) confDir() string { return HostPath(cmp.Or(c.ConfDir, "/etc/cni/multus/net.d")) }

// HostPath returns the host's name for a path that was written for Multus's container, which has the host's files below /host.
func HostPath(path string) string {
	if _, err := os.Lstat(path); err == nil {
		return path
	}
	for _, mount := range []string{"/host/", "/hostroot/"} {
		if rest, found := strings.CutPrefix(path, mount); found {
			return "/" + rest
		}
	}
	return path
}
