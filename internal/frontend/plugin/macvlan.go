package plugin

import (
	"cmp"

	"github.com/cleatnet/cleat/internal/ledger"
)

type macvlan struct {
	masterKeys
	Mode       string `json:"mode"`
	MAC        string `json:"mac"`
	BCQueueLen uint32 `json:"bcqueuelen"`
	sublink
}

func (m *macvlan) prepare(c *call) error {
	mode, modeErr := parseMode(m.Mode, "bridge", "private", "vepa", "passthru")
	mac, macErr := c.ownMAC(m.MAC)
	part := ledger.Sublink{Kind: ledger.Macvlan, Mode: mode, BroadcastQueue: m.BCQueueLen, Inside: ledger.Inside{MAC: mac}}
	return cmp.Or(modeErr, macErr, m.describeOnMaster(c, m.masterKeys, part), m.addresses.requireFor(c.version))
}
