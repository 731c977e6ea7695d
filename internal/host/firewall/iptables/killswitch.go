package iptables

import (
	"fmt"
	"net/netip"
	"strconv"
	"strings"

	"github.com/cleatnet/cleat/internal/host/firewall/model"
	"github.com/cleatnet/cleat/internal/ledger"
)

// killSwitchChain returns for replies and for what containers send to each other, and leads the rest to the exceptions.
var killSwitchChain = chain{"filter", model.OwnPrefix + "KILL-SWITCH"}

// killSwitch returns the items that apply the model.KillSwitch to the packets that are sent to killSwitchChain.
func (b *Backend) killSwitch() []model.Item {
	// The order of these rules matters, so any change to them makes a new chain.
	exceptions := chain{"filter", model.OwnPrefix + "KILL-" + model.Hash(b.KillSwitch)}
	items := []model.Item{
		denyChain, denyHook, killSwitchChain, exceptions,
		killSwitchChain.rule(first, "", "-m", "conntrack", "--ctdir", "REPLY", "-j", model.Return),
		killSwitchChain.rule(last, "", "-j", exceptions.name),
	}
	for _, exception := range b.KillSwitch {
		items = append(items, exceptions.rule(last, "", exceptionWords(exception)...))
	}
	return append(items, exceptions.rule(last, "", "-j", model.Drop))
}

func exceptionWords(e model.Exception) (words []string) {
	if e.From.IsValid() {
		words = append(words, "-s", e.From.String())
	}
	if e.To.IsValid() {
		words = append(words, "-d", e.To.String())
	}
	if e.Out != "" {
		words = append(words, "-o", linkWord(e.Out))
	}
	if e.Protocol != 0 {
		words = append(words, "-p", strconv.Itoa(int(e.Protocol)))
	}
	if e.Ports != (model.PortRange{}) {
		words = append(words, "-m", string(ledger.ProtocolOf(e.Protocol)), "--dport", fmt.Sprintf("%d:%d", e.Ports.First, e.Ports.Last))
	}
	if e.Denies {
		return append(words, "-j", model.Drop)
	}
	return append(words, "-j", model.Return)
}

// linkWord spells the name of a link in a model.Scope.
func linkWord(name string) string {
	if start, wild := strings.CutSuffix(name, "*"); wild {
		return start + "+"
	}
	return name
}

// confine puts a masqueraded address behind the kill switch, if there is one.
func (b *Backend) confine(address netip.Prefix, owner ledger.Tag) []model.Item {
	if b.KillSwitch == nil {
		return nil
	}
	addr := address.Addr().String()
	return append(b.killSwitch(),
		denyChain.rule(last, owner, "-s", addr, "!", "-d", address.Masked().String(), "-j", killSwitchChain.name),
		killSwitchChain.rule(first, owner, "-d", addr, "-j", model.Return))
}
