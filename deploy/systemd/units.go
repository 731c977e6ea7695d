// Package systemd holds the units that the packages ship, so that `cleat install` writes the same.
package systemd

import _ "embed"

// AgentUnit is cleatd.service.
//
//go:embed cleatd.service
var AgentUnit string
