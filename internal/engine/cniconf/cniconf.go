// Package cniconf reads the host's CNI configuration, and says what each network would do without running it.
package cniconf

import (
	"encoding/json"
	"reflect"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/cni/conflist"
	"github.com/cleatnet/cleat/internal/host/ipam"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Examiner reviews one plugin's object of a configuration list.
// Only the plugins know their own keys, so the caller supplies it: see plugin.Examine.
type Examiner func(object json.RawMessage, network, version, cniPath string) Review

// Review is what can be said of one plugin's configuration without running it.
type Review struct {
	// Err is why ADD would refuse it.
	Err     error
	Unknown []UnknownKey
	// Request has a store and sets if host-local gives the addresses.
	ipam.Request
	// Routes says that the host forwards the container's traffic, and Opens that the firewall is opened for it.
	Routes, Opens bool
	// Behind are the networks that it runs, as far as the host's files tell, and BinDirs has their plugins.
	Behind  []*conflist.List
	BinDirs []string
}

// UnknownKey is a key that has no effect.
type UnknownKey struct {
	Path string
	// Meant is the known key that it is close to, if any.
	Meant string
}

// Setup is the host's CNI configuration.
type Setup struct {
	ConfDir, BinDir string
	Networks        []Network
	Problems        []*conflist.Problem
}

// Network is a configured network, with a review of each of its plugins.
type Network struct {
	conflist.Network
	Reviews []Review
	// Behind is set for one that the multus plugin in File runs.
	Behind  bool
	BinDirs []string
}

func (examine Examiner) network(loaded conflist.Network, binDirs []string) Network {
	network := Network{Network: loaded, BinDirs: binDirs}
	for _, step := range loaded.Plugins {
		network.Reviews = append(network.Reviews, examine(step.Raw, loaded.Name, loaded.Version, strings.Join(binDirs, ":")))
	}
	return network
}

// Load reads and reviews the configuration.
func Load(confDir, binDir string, examine Examiner) Setup {
	setup := Setup{ConfDir: confDir, BinDir: binDir}
	var networks []conflist.Network
	networks, setup.Problems = conflist.LoadDir(confDir)
	for _, loaded := range networks {
		network := examine.network(loaded, []string{binDir})
		setup.Networks = append(setup.Networks, network)
		for _, review := range network.Reviews {
			for _, list := range review.Behind {
				// One of the directory's own gets its review anyway.
				if !slices.ContainsFunc(networks, func(other conflist.Network) bool { return reflect.DeepEqual(other.List, list) }) {
					behind := examine.network(conflist.Network{List: list, File: loaded.File}, review.BinDirs)
					behind.Behind = true
					setup.Networks = append(setup.Networks, behind)
				}
			}
		}
	}
	return setup
}

// Stores returns the lease store of each network that has one.
func (s Setup) Stores() map[string]ledger.Store {
	stores := map[string]ledger.Store{}
	for _, network := range s.Networks {
		for _, review := range network.Reviews {
			if review.Store.Dir != "" {
				stores[network.Name] = review.Store
			}
		}
	}
	return stores
}
