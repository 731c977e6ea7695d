package agent

import (
	"fmt"
	"io"
	"testing"
)

func TestDefaultsAreFlannelds(t *testing.T) {
	o, err := parseOptions(nil, io.Discard)
	if err != nil {
		t.Fatal(err)
	}
	got := fmt.Sprintln(o.kubernetes, o.annotationPrefix, o.netConf, o.markReady, o.etcd.Endpoints, o.etcd.Prefix, o.etcd.Margin, o.etcd.Duration,
		o.subnetFile, o.masquerade, o.fixedPorts, o.blackhole, o.forward, o.resync, o.healthIP, o.healthPort)
	const want = "false flannel.alpha.coreos.com /etc/kube-flannel/net-conf.json true [http://127.0.0.1:4001 http://127.0.0.1:2379] /coreos.com/network 1h0m0s 24h0m0s " +
		"/run/flannel/subnet.env false false false true 5s 0.0.0.0 0\n"
	if got != want {
		t.Errorf("got  %swant %s", got, want)
	}
}

func TestCommandLineWinsOverVariables(t *testing.T) {
	for name, value := range map[string]string{
		"FLANNELD_IFACE": "loses", "FLANNELD_IP_MASQ": "TRUE\r", "FLANNELD_IPTABLES_FORWARD_RULES": "true", "FLANNELD_PUBLIC_IP": "",
		"FLANNELD_MASQUERADE_EXEMPT": "10.1.2.3/8, fd00::/8", "FLANNELD_VERSION": "v0.26.1",
	} {
		t.Setenv(name, value)
	}
	o, err := parseOptions([]string{"-iface", "eth1", "--iface=eth2", "--iface=", "--iptables-forward-rules=false"}, io.Discard)
	if err != nil {
		t.Fatal(err)
	}
	if got, want := fmt.Sprint(o.selection.Names, o.masquerade, o.forward, o.exempt, o.version), "[eth1 eth2] true false [10.0.0.0/8 fd00::/8] false"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}
