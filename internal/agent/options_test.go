package agent

import (
	"fmt"
	"io"
	"strings"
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

func TestABadValueSaysWhatTheFlagTakes(t *testing.T) {
	const duration = "write a duration with its unit, such as 60s, 5m or 24h"
	for _, test := range []struct{ name, value, advice string }{
		{"cri-grace", "60", duration}, {"whereabouts-reclaim", "5", duration}, {"subnet-lease-duration", "1d", duration},
		{"network-policy", "off", "write true or false"}, {"ip-masq", "yes", "write true or false"},
		{"iptables-resync", "5s", "write a whole number"}, {"healthz-port", "-1", "write a whole number that is not negative"},
		{"public-ip", "192.0.2.1/24", "write an IP address, with no prefix length"},
	} {
		t.Run(test.name, func(t *testing.T) {
			want := fmt.Sprintf("%q is no value for --%s: %s", test.value, test.name, test.advice)
			if _, err := parseOptions([]string{"--" + test.name + "=" + test.value}, io.Discard); fmt.Sprint(err) != want {
				t.Errorf("got %v, want %s", err, want)
			}
			variable := "FLANNELD_" + strings.ToUpper(strings.ReplaceAll(test.name, "-", "_"))
			t.Setenv(variable, test.value)
			if _, err := parseOptions(nil, io.Discard); fmt.Sprint(err) != variable+": "+want {
				t.Errorf("got %v, want %s: %s", err, variable, want)
			}
		})
	}
}
