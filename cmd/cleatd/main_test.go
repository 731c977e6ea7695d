package main

import (
	"fmt"
	"go/build"
	"io"
	"io/fs"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/agent"
)

func parse(args ...string) error {
	_, err := agent.New(args, io.Discard, features()...)
	return err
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
			if err := parse("--" + test.name + "=" + test.value); fmt.Sprint(err) != want {
				t.Errorf("got %v, want %s", err, want)
			}
			variable := "FLANNELD_" + strings.ToUpper(strings.ReplaceAll(test.name, "-", "_"))
			t.Setenv(variable, test.value)
			if err := parse(); fmt.Sprint(err) != variable+": "+want {
				t.Errorf("got %v, want %s: %s", err, variable, want)
			}
		})
	}
}

// flagSet is a feature that only looks at the flags of the others.
type flagSet struct{ flags *agent.Flags }

func (f *flagSet) Flags(flags *agent.Flags) { f.flags = flags }
func (*flagSet) Setup(*agent.Agent) error   { return nil }

func TestDefaultsAreFlannelds(t *testing.T) {
	all := new(flagSet)
	if _, err := agent.New(nil, io.Discard, append(features(), all)...); err != nil {
		t.Fatal(err)
	}
	for name, want := range map[string]string{
		"kube-subnet-mgr": "false", "kube-annotation-prefix": "flannel.alpha.coreos.com", "set-node-network-unavailable": "true",
		"net-config-path": "/etc/kube-flannel/net-conf.json", "subnet-file": "/run/flannel/subnet.env",
		"etcd-endpoints": "http://127.0.0.1:4001,http://127.0.0.1:2379", "etcd-prefix": "/coreos.com/network",
		"subnet-lease-renew-margin": "60", "subnet-lease-duration": "24h0m0s",
		"ip-masq": "false", "ip-masq-fully-random-disable": "false", "ip-blackhole-route": "false",
		"iptables-forward-rules": "true", "iptables-resync": "5", "healthz-ip": "0.0.0.0", "healthz-port": "0",
	} {
		if got := all.flags.Lookup(name).Value.String(); got != want {
			t.Errorf("--%s is %s, want %s", name, got, want)
		}
	}
}

func TestFlagsThatDoNotFitAreRefused(t *testing.T) {
	for args, blamed := range map[string]string{
		"--handover":                     "--handover",
		"--hot-plug":                     "--hot-plug or --multus-config",
		"--network-policy":               "--network-policy",
		"--policy-audit":                 "--policy-audit or --policy-keep-connections",
		"--standalone --ip-masq":         "--standalone",
		"--masquerade-exempt=10.0.0.0/8": "--masquerade-exempt",
		"--public-ip=fd00::1":            "--public-ip",
		"--healthz-ip=nowhere":           "--healthz-ip",
		"--healthz-port=65536":           "--healthz-port",
		"--iptables-resync=0":            "--iptables-resync",
		"--cri-grace=1ms":                "--cri-grace",
		"--whereabouts-reclaim=25h":      "--whereabouts-reclaim",
		"--subnet-lease-duration=1s":     "--subnet-lease-duration",
		"--subnet-lease-renew-margin=0":  "--subnet-lease-renew-margin",
	} {
		if err := parse(strings.Fields(args)...); err == nil || !strings.HasPrefix(err.Error(), blamed+": ") {
			t.Errorf("%s: got %v, want an error about %s", args, err, blamed)
		}
	}
}

// Features may share only the snapshot, and the runner must not know them.
func TestNoPackageOfTheAgentImportsAnotherFeature(t *testing.T) {
	const module = "github.com/cleatnet/cleat/"
	var folders []string
	for _, feature := range features() {
		folders = append(folders, strings.TrimPrefix(reflect.Indirect(reflect.ValueOf(feature)).Type().PkgPath(), module))
	}
	featureOf := func(path string) int {
		return slices.IndexFunc(folders, func(folder string) bool { return strings.HasPrefix(path+"/", folder+"/") })
	}
	err := fs.WalkDir(os.DirFS("../.."), "internal/agent", func(dir string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.IsDir() {
			return err
		}
		pkg, _ := build.ImportDir("../../"+dir, 0) // A folder with no Go files has no imports.
		for _, path := range pkg.Imports {
			if imported := featureOf(strings.TrimPrefix(path, module)); imported >= 0 && imported != featureOf(dir) {
				t.Errorf("%s imports %s", dir, path)
			}
		}
		return nil
	})
	if err != nil {
		t.Fatal(err)
	}
}
