package hosts

import "github.com/cleatnet/cleat/internal/testkit/nettest"

// event is something that happens to a host while its containers run.
type event struct {
	name   string
	happen func(h *host)
}

var events = []event{
	{"reload", func(h *host) {
		if h.shape.reload != nil {
			h.shape.reload(h)
		} else {
			h.Sh("echo 'flush ruleset; table inet filter { chain forward { type filter hook forward priority filter; }; }' | nft -f -")
		}
	}},
	{"flush", func(h *host) {
		h.Sh("nft flush ruleset")
		h.flushed = true
	}},
	{"iptables-restore", func(h *host) {
		h.Sh("iptables-save >/run/saved4; ip6tables-save >/run/saved6")
		gone := h.outdateTheSave()
		h.Sh("iptables-restore /run/saved4; ip6tables-restore /run/saved6")
		h.awaitNoRuleFor(gone)
	}},
	{"nft -f", func(h *host) {
		h.Sh("{ echo 'flush ruleset'; nft list ruleset; } >/run/saved")
		gone := h.outdateTheSave()
		if _, err := h.Try("nft -f /run/saved"); h.shape.afterNFTLoad != nil {
			h.shape.afterNFTLoad(h, err)
		} else if err != nil {
			h.t.Fatal(err)
		}
		h.awaitNoRuleFor(gone)
	}},
	{"reboot", func(h *host) {
		h.reboot()
		h.startContainers()
	}},
	{"uplink down and up", func(h *host) {
		h.Sh("ip link set uplink down")
		if h.standby != nil {
			for _, c := range h.containers {
				h.leaves(c.Namespace, c.ID, h.standby.ID)
			}
		}
		h.Sh("ip link set uplink up")
		h.ifup()
	}},
}

// outdateTheSave starts one container and ends another, which it returns.
func (h *host) outdateTheSave() (gone *nettest.Pod) {
	h.t.Helper()
	gone = h.containers[1]
	h.containers[1] = h.start(gone.Network, gone.Ports[0]+100)
	h.Del(gone.Network, gone.Call)
	return gone
}
