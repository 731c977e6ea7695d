package cni

import "slices"

// Version is a version of the specification.
type Version string

// Versions lists the versions that Cleat supports, oldest first.
var Versions = []Version{"0.1.0", "0.2.0", "0.3.0", "0.3.1", "0.4.0", "1.0.0", Newest}

// Newest is the version whose shape Result has.
const Newest Version = "1.1.0"

// Before reports whether v is older than other. Both must be in Versions.
func (v Version) Before(other Version) bool {
	return slices.Index(Versions, v) < slices.Index(Versions, other)
}
