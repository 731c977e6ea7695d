package model

// MarkMatch matches a packet mark whose bits under Mask are Value, or are not.
type MarkMatch struct {
	Value, Mask uint32
	Negated     bool
}

// GateMark is what a container's packet has in its mark between a Path's Chain and its Gate. It is set
// only where all bits of Mask are clear, so clearing them again gives other programs their mark back.
type GateMark struct {
	Value, Mask uint32
	// Free selects the packets that get it, and Set those that have it.
	Free, Set []MarkMatch
}

// No single bit would do: mwan3, NetBird and an uplink's mark all have bit 12, and Calico and Cilium use the upper half.
// No uplink's mark looks like the low value. The high one is for packets with a low bit in use, and fits beside Mullvad's mark.
const (
	lowGate, lowGateMask   = 0x1080, 0x10ff
	highGate, highGateMask = 0x92000000, 0x92800000
)

// GateMarks are alternatives. A packet gets at most one, in whatever order and however often they are tried.
var GateMarks = []GateMark{
	{
		Value: lowGate, Mask: lowGateMask,
		Free: []MarkMatch{{0, lowGateMask, false}},
		Set:  []MarkMatch{{lowGate, lowGateMask, false}},
	},
	{
		Value: highGate, Mask: highGateMask,
		Free: []MarkMatch{{0, highGateMask, false}, {0, lowGateMask, true}, {lowGate, lowGateMask, true}},
		Set:  []MarkMatch{{highGate, highGateMask, false}, {0, lowGateMask, true}},
	},
}
