package plugins

import (
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
)

func TestLoopback(t *testing.T) {
	h, c := newHost(t)
	conf := chain(plugin("loopback"))
	added := addChecked(t, h, conf, c.Call())
	expect.Equal(t, "the result", canonical(t, added.Raw), canonical(t, []byte(`{"cniVersion":"1.0.0",
		"interfaces":[{"name":"lo","mac":"00:00:00:00:00:00","sandbox":"/run/netns/c1"}],
		"ips":[{"interface":0,"address":"127.0.0.1/8"},{"interface":0,"address":"::1/128"}]}`)))
	h.Del(conf, c.Call())
	facts{"ip link show lo": "<LOOPBACK>"}.holdIn(t, c.Namespace)
	facts{"ip link show lo": "<LOOPBACK,UP"}.holdIn(t, h.Namespace)
	expect.Refused(t, check(h, conf, c.Call(), added), 999, "down")
}

func TestLoopbackRefusesAnotherAddress(t *testing.T) {
	h, c := newHost(t)
	c.Sh("ip addr add 10.9.0.1/32 dev lo")
	_, err := h.Chain("ADD", chain(plugin("loopback")), c.Call())
	expect.Refused(t, err, 999, "10.9.0.1")
}

func TestLoopbackAnswersInOldShapes(t *testing.T) {
	h, c := newHost(t)
	expect.Equal(t, "0.2.0", field(t, h.Add(chainAt("0.2.0", plugin("loopback")), c.Call()).Raw, "ip4"), `{"ip":"127.0.0.1/8"}`)
	expect.Equal(t, "0.3.1", field(t, h.Add(chainAt("0.3.1", plugin("loopback")), c.Call()).Raw, "ips"),
		`[{"address":"127.0.0.1/8","interface":0,"version":"4"},{"address":"::1/128","interface":0,"version":"6"}]`)
}
