package multinet

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/cleatnet/cleat/internal/base/bom"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/cni/conflist"
	"github.com/cleatnet/cleat/internal/host/install"
)

// DefaultBinDir is where Multus looks for plugins before CNI_PATH, unless binDir names another place.
const DefaultBinDir = "/opt/cni/bin"

// Daemon is Multus's daemon-config.json.
type Daemon struct {
	// Keys has all of the file's keys. Those that the plugin knows override the plugin's own.
	Keys cni.Object `json:"-"`

	CNIVersion          string `json:"cniVersion"`
	CNIConfigDir        string `json:"cniConfigDir"`
	AutoconfigDir       string `json:"multusAutoconfigDir"`
	ConfigFile          string `json:"multusConfigFile"`
	MasterCNI           string `json:"multusMasterCNI"`
	OverrideNetworkName bool   `json:"overrideNetworkName"`
	BinDir              string `json:"binDir"`
	Config
}

// ParseDaemon reads daemon-config.json, which may start with a byte-order mark.
func ParseDaemon(data []byte) (d Daemon, _ error) {
	data = bom.Trim(data)
	if err := cmp.Or(json.Unmarshal(data, &d), json.Unmarshal(data, &d.Keys)); err != nil {
		return d, err
	}
	return d, nil
}

// Fronts reports whether the network that a runtime takes is one of Multus's.
func Fronts(runtime conflist.Runtime) bool {
	first, _ := runtime.First()
	return first != nil && first.IsMultus()
}

// Generated is the file that has the runtime call multus-shim.
type Generated struct {
	Path string
	// Content is nil where somebody else's file is there already.
	Content []byte
	// Ignored, if not nil, names a network that sorts before the default one, and came later.
	Ignored error
}

// ErrDefaultLost marks a default network that can no longer be read. Cleat never picks another one by itself.
var ErrDefaultLost = errors.New("no pod can start, since Multus's default network is lost")

// Generate returns the path and content of the Generated file. It goes in the runtime's directory, unless a key names
// another.
func (d Daemon) Generate(runtime conflist.Runtime) (g Generated, err error) {
	confDir := HostPath(cmp.Or(d.CNIConfigDir, runtime.ConfDir))
	g.Path = filepath.Join(confDir, "00-multus.conf")
	var keys cni.Object
	if d.ConfigFile == "" || d.ConfigFile == "auto" {
		var primary conflist.Network
		if primary, err = d.primary(HostPath(cmp.Or(d.AutoconfigDir, confDir)), runtime.BinDir, &g); err == nil {
			keys = d.inFrontOf(primary)
		}
	} else {
		g.Path = filepath.Join(confDir, filepath.Base(d.ConfigFile))
		keys, err = copyOf(HostPath(d.ConfigFile))
	}
	if _, missing := os.Lstat(g.Path); missing == nil && !install.WrittenByAgent(g.Path) {
		return Generated{Path: g.Path}, nil
	} else if err != nil {
		return g, err
	}
	keys.Set(install.AgentMarkKey, install.AgentMarkValue)
	g.Content, err = json.MarshalIndent(keys, "", "  ")
	g.Content = append(g.Content, '\n')
	return g, err
}

func copyOf(path string) (keys cni.Object, _ error) {
	if _, problem := conflist.LoadFile(path); problem != nil {
		return nil, fmt.Errorf("multusConfigFile: %w", problem)
	}
	text, err := os.ReadFile(path)
	err = cmp.Or(err, json.Unmarshal(bom.Trim(text), &keys))
	return keys, err
}

// primary returns the default network: the one that multusMasterCNI names, or else the one that the
// generated file has already, or else the directory's first. That file is the record of the choice, so it outlasts the agent.
func (d Daemon) primary(dir, binDir string, g *Generated) (conflist.Network, error) {
	var networks []conflist.Network
	files, _ := conflist.Files(dir)
	for _, file := range files {
		if network, problem := conflist.LoadFile(file); problem == nil && !network.IsMultus() {
			networks = append(networks, network)
		}
	}
	own := filepath.Join(dir, install.Conflist)
	if d.MasterCNI == "" && install.WrittenByAgent(own) {
		// A leftover whose plugin is gone was the directory's first until the agent had a subnet.
		networks = slices.DeleteFunc(networks, func(n conflist.Network) bool {
			return n.Plugins[0].MissingFrom(binDir, HostPath(cmp.Or(d.BinDir, DefaultBinDir)))
		})
	}
	named := func(file string) int {
		return slices.IndexFunc(networks, func(n conflist.Network) bool { return n.File == file })
	}
	at := slices.IndexFunc(networks, conflist.Network.ForPods)
	advice := fmt.Sprintf("name the right file in multusMasterCNI, or delete %s to take the first", g.Path)
	switch chosen := chosenIn(g.Path); {
	case d.MasterCNI != "":
		at = named(filepath.Join(dir, d.MasterCNI))
	case filepath.Dir(chosen) != filepath.Clean(dir) || chosen == "":
	case named(chosen) >= 0:
		if at >= 0 && at < named(chosen) {
			g.Ignored = fmt.Errorf("%s sorts first, but the pods' default network stays %s; remove that file, %s",
				networks[at].File, chosen, advice)
		}
		at = named(chosen)
	case install.WrittenByAgent(own):
		// The agent writes its own network once the node's earlier one is gone.
		at = named(own)
	default:
		_, problem := conflist.LoadFile(chosen)
		return conflist.Network{}, fmt.Errorf("%w: %w; put it back, %s", ErrDefaultLost,
			cmp.Or(problem, &conflist.Problem{File: chosen, Err: errors.New("it leads back to Multus")}), advice)
	}
	if at < 0 {
		return conflist.Network{}, fmt.Errorf("%w in %s", ErrNoNetwork, filepath.Join(dir, d.MasterCNI))
	}
	return networks[at], nil
}

// chosenIn returns the default network in a file that the agent has generated, or "" if there is no such file.
func chosenIn(path string) string {
	var config Config
	if install.WrittenByAgent(path) {
		text, _ := os.ReadFile(path)
		_ = json.Unmarshal(text, &config) // A damaged one records no choice.
	}
	return config.ClusterNetwork
}

func (d Daemon) inFrontOf(primary conflist.Network) cni.Object {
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
	keys := cni.Object{"name": cni.JSON("multus-cni-network"), "type": cni.JSON("multus-shim"),
		"cniVersion": cni.JSON(version), "capabilities": cni.JSON(capabilities)}
	if keys.Set("clusterNetwork", primary.File); d.OverrideNetworkName {
		keys.Set("name", primary.Name)
	}
	return keys
}
