package plugin

import (
	"cmp"

	spec "github.com/containernetworking/cni/pkg/types"

	"github.com/cleatnet/cleat/internal/ledger"
)

type dummy struct {
	DNS spec.DNS `json:"dns"`
	sublink
}

func (d *dummy) prepare(c *call) error {
	return cmp.Or(d.describe(c, ledger.Sublink{Kind: ledger.Dummy}, d.DNS), d.addresses.require(c))
}
