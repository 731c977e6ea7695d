package overlay

import (
	"fmt"
	"io"
	"testing"

	"github.com/cleatnet/cleat/internal/agent"
)

func parse(t *testing.T, args ...string) (*options, agent.NetworkOptions) {
	t.Helper()
	feature := New(nil)
	a, err := agent.New(args, io.Discard, feature)
	if err != nil {
		t.Fatal(err)
	}
	return &feature.(*network).options, a.Options.Network
}

func TestEtcdDefaultsAreFlannelds(t *testing.T) {
	o, _ := parse(t)
	if got, want := fmt.Sprint(o.etcd.Endpoints, o.etcd.Margin), "[http://127.0.0.1:4001 http://127.0.0.1:2379] 1h0m0s"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestCommandLineWinsOverVariables(t *testing.T) {
	for name, value := range map[string]string{
		"FLANNELD_IFACE": "loses", "FLANNELD_IP_MASQ": "TRUE\r", "FLANNELD_IPTABLES_FORWARD_RULES": "true", "FLANNELD_PUBLIC_IP": "",
		"FLANNELD_MASQUERADE_EXEMPT": "10.1.2.3/8, fd00::/8", "FLANNELD_VERSION": "v0.26.1",
	} {
		t.Setenv(name, value)
	}
	// FLANNELD_VERSION is no value for the switch --version, so parsing fails unless it is ignored.
	o, shared := parse(t, "-iface", "eth1", "--iface=eth2", "--iface=", "--iptables-forward-rules=false")
	if got, want := fmt.Sprint(shared.Selection.Names, o.masquerade, shared.Forward, shared.Exempt), "[eth1 eth2] true false [10.0.0.0/8 fd00::/8]"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}
