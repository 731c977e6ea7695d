package dhcplease

import (
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/ledger"
)

func TestAPauseEndsAtTheLeasesNextDeadline(t *testing.T) {
	const pause = 10 * time.Hour
	lease := func(rebind, expire time.Duration) ledger.DHCP {
		return ledger.DHCP{Grant: &ledger.Grant{Rebind: ledger.Now().Add(rebind), Expire: ledger.Now().Add(expire)}}
	}
	for name, test := range map[string]struct {
		lease ledger.DHCP
		want  time.Duration
	}{
		"both are far off":    {lease(20*time.Hour, 30*time.Hour), pause},
		"rebinding is due":    {lease(time.Hour, 2*time.Hour), time.Hour},
		"it is rebinding":     {lease(-time.Hour, 2*time.Hour), 2 * time.Hour},
		"it has expired":      {lease(-2*time.Hour, -time.Hour), pause},
		"there is no address": {ledger.DHCP{}, pause},
	} {
		if got := beforeDeadline(pause, test.lease).Round(time.Hour); got != test.want {
			t.Errorf("%s: got %v, want %v", name, got, test.want)
		}
	}
}
