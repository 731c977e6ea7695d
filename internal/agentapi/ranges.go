package agentapi

// ListRanges is answered with the Ranges of the node's own networks, and of the cluster-wide pools that the agent knows.
// Only the cluster's first few nodes know the pools, so a caller asks every node, and keeps one of each shared Range.
const ListRanges Op = "ranges"

// Range says how full a range of addresses is.
type Range struct {
	// Network is the network's name or, if the range is shared, the IPPool's.
	Network string `json:"network"`
	// Range is a subnet, or FIRST-LAST, or several of those with commas.
	Range string `json:"range"`
	// Shared says that the range is of a cluster-wide pool, and not the node's own.
	Shared bool `json:"shared"`
	// Size counts the addresses that pods can get, up to 2^20 in a node's own range and 2^32 in a shared one.
	Size uint64 `json:"size"`
	Free uint64 `json:"free"`
}
