package multinet

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"

	"github.com/cleatnet/cleat/internal/chain"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/install"
)

// Daemon is Multus's daemon-config.json.
type Daemon struct {
	// Keys has them all. Those that the plugin knows replace its own.
	Keys cni.Object `json:"-"`

	CNIVersion          string `json:"cniVersion"`
	CNIConfigDir        string `json:"cniConfigDir"`
	AutoconfigDir       string `json:"multusAutoconfigDir"`
	ConfigFile          string `json:"multusConfigFile"`
	MasterCNI           string `json:"multusMasterCNI"`
	OverrideNetworkName bool   `json:"overrideNetworkName"`
	Config
}

// ParseDaemon reads it as a user may have saved it.
func ParseDaemon(data []byte) (d Daemon, _ error) {
	data = bytes.TrimPrefix(data, []byte("\ufeff"))
	if err := cmp.Or(json.Unmarshal(data, &d), json.Unmarshal(data, &d.Keys)); err != nil {
		return d, err
	}
	return d, nil
}

// Fronts reports whether the network that a runtime takes from a directory is one of Multus's.
func Fronts(confDir string) bool {
	files, _ := chain.Files(confDir)
	for _, file := range files {
		if network, problem := chain.LoadFile(file); problem == nil {
			return IsMultus(network.List)
		}
	}
	return false
}

// Generate returns the file that has the runtime call multus-shim. content is nil
// where somebody else's is there already. confDir is the runtime's, unless a key names another.
func (d Daemon) Generate(confDir string) (path string, content []byte, _ error) {
	confDir = HostPath(cmp.Or(d.CNIConfigDir, confDir))
	path = filepath.Join(confDir, "00-multus.conf")
	var keys cni.Object
	var err error
	if d.ConfigFile == "" || d.ConfigFile == "auto" {
		keys, err = d.inFrontOfPrimary(HostPath(cmp.Or(d.AutoconfigDir, confDir)))
	} else {
		path = filepath.Join(confDir, filepath.Base(d.ConfigFile))
		keys, err = copyOf(HostPath(d.ConfigFile))
	}
	if _, missing := os.Lstat(path); missing == nil && !install.WrittenByAgent(path) {
		return path, nil, nil
	} else if err != nil {
		return path, nil, err
	}
	keys.Set(install.AgentMarkKey, install.AgentMarkValue)
	content, err = json.MarshalIndent(keys, "", "  ")
	return path, append(content, '\n'), err
}

func copyOf(path string) (keys cni.Object, _ error) {
	if _, problem := chain.LoadFile(path); problem != nil {
		return nil, fmt.Errorf("multusConfigFile: %w", problem)
	}
	text, err := os.ReadFile(path)
	err = cmp.Or(err, json.Unmarshal(bytes.TrimPrefix(text, []byte("\ufeff")), &keys))
	return keys, err
}

func (d Daemon) inFrontOfPrimary(dir string) (cni.Object, error) {
	networks, _ := chain.LoadDir(dir)
	for _, primary := range networks {
		if IsMultus(primary.List) || d.MasterCNI != "" && filepath.Base(primary.File) != d.MasterCNI || d.MasterCNI == "" && !primary.ForPods() {
			continue
		}
		capabilities := map[string]bool{}
		for _, plugin := range primary.Plugins {
			for name, wanted := range plugin.Capabilities {
				if wanted {
					capabilities[name] = true
				}
			}
		}
		// A runtime that is too old for the newest version would refuse every result.
		version := cmp.Or(d.CNIVersion, "0.3.1")
		keys := cni.Object{"name": cni.JSON("multus-cni-network"), "type": cni.JSON("multus-shim"), "cniVersion": cni.JSON(version), "capabilities": cni.JSON(capabilities)}
		if keys.Set("clusterNetwork", primary.File); d.OverrideNetworkName {
			keys.Set("name", primary.Name)
		}
		return keys, nil
	}
	return nil, fmt.Errorf("%w in %s", ErrNoNetwork, filepath.Join(dir, d.MasterCNI))
}
