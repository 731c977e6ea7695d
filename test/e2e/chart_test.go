//go:build e2e

package e2e

import (
	"os"
	"os/exec"
	"strings"
	"testing"
)

func render(args string) (string, error) {
	out, err := exec.Command(os.Getenv("HELM"), append([]string{"template", "cleat", chart}, strings.Fields(args)...)...).CombinedOutput()
	return string(out), err
}

func TestChartValues(t *testing.T) {
	for _, test := range []struct{ args, want, not string }{
		{"", "--replace-calico", "--except"},
		{"", "--network-policy", "--policy-"},
		{"--set networkPolicy=null", "--network-policy", "--policy-"},
		{"--set networkPolicy.enabled=false", "--network-policy=false", "--network-policy\n"},
		{"--set mode=plugins,networkPolicy.enabled=false", "--network-policy=false", "networkpolicies"},
		{"", "kind: ValidatingAdmissionPolicyBinding", "--network-policy=false"},
		{"--kube-version 1.29.9", "--kube-subnet-mgr", "ValidatingAdmissionPolicy"},
		{"--set admissionPolicy.enabled=false", "--kube-subnet-mgr", "ValidatingAdmissionPolicy"},
		{"--set admissionPolicy=null", "ValidatingAdmissionPolicy", "--network-policy=false"},
		{"--set extraArgs={--kube-annotation-prefix=net.example/pods}", `"net.example/pods-backend-data"`, "flannel.alpha"},
		{"--set networkPolicy.enabled=false", "nodes/status", "[networking.k8s.io]"},
		{"--set networkPolicy.enabled=false", "nodes/status", "namespaces]"},
		{"--set networkPolicy.audit=true", "--policy-audit", "--policy-keep-connections"},
		{"--set networkPolicy.keepConnections=true", "--policy-keep-connections", "--policy-audit"},
		{"--set networkPolicy.audit=true,networkPolicy.enabled=false", "--network-policy=false", "--policy-audit"},
		{"--set networkPolicy.dns.minTTL=12h", "--policy-dns-min-ttl=12h", "--policy-audit"},
		{"--set networkPolicy.audit=true,uninstall=true", "--uninstall", "--policy-audit"},
		{"--set mode=plugins", "--standalone", "--network-policy"},
		{"--set mode=plugins", "--standalone", "networkpolicies"},
		{"--set mode=flannel,existingConfigMap=theirs", "--kube-subnet-mgr", "--network-policy"},
		{"--set mode=flannel,existingConfigMap=theirs", "nodes/status", "pods"},
		{"--set mode=flannel,existingConfigMap=theirs,networkPolicy.enabled=true", "--network-policy", "pods/status"},
		{"--set mode=flannel,existingConfigMap=theirs,networkPolicy.enabled=true", "[networking.k8s.io]", "projectcalico"},
		{"--set multiNetwork.enabled=false", "--preflight", "network-attachment-definitions"},
		{"--set mode=plugins", "--except=flannel,calico,calico-ipam\n", "--kube-subnet-mgr"},
		{"--set mode=plugins", "nodes/status", "--write-conflist"},
		{"--set multiNetwork.crds=null", "CustomResourceDefinition", "--except"},
		{"--set multiNetwork.crds=false", "--multi-network", "CustomResourceDefinition"},
		{"--set mode=plugins", "--multi-network", "projectcalico"},
		{"--set mode=plugins,multiNetwork.enabled=false", "calico-ipam,multus,multus-shim,whereabouts", "Role"},
		{"--set mode=plugins,multiNetwork.enabled=false", "automountServiceAccountToken: false", "--multi-network"},
		{"--set mode=flannel,existingConfigMap=theirs", "--except=calico,calico-ipam,multus", "pods/status"},
		{"--set mode=flannel,existingConfigMap=theirs,multiNetwork.enabled=true", "--multi-network", "--replace-calico"},
		{"--set mode=calico", "--replace-calico", "CustomResourceDefinition\nmetadata:\n  name: ippools.crd"},
		{"--set mode=calico", "its own node's HostEndpoints", `"*"`},
		{"--set mode=calico --kube-version 1.29.9", "ipamhandles", "ValidatingAdmissionPolicy"},
		{"--set mode=calico,calico.pool.cidr=,multiNetwork.enabled=false", "ipamhandles", "resources: [ippools]\n"},
		{"--set mode=calico,calico.crds=true", "name: ippools.crd.projectcalico.org", "--kube-subnet-mgr"},
		{"--set mode=calico,uninstall=true,handover=true", "--handover", "--preflight"},
		{"", "--flows\n", "pods/exec"},
		{"--set flows=null,viewer=null", "--flows\n", "pods/exec"},
		{"--set flows.log=-", "--flows-log=-", "pods/exec"},
		{"--set mode=plugins", "--standalone", "--flows"},
		{"--set mode=flannel,existingConfigMap=theirs,flows.enabled=false", "--kube-subnet-mgr", "services"},
		{"--set viewer.enabled=true,admissionPolicy.enabled=false", "only the queries of kubectl cleat", "may change only"},
		{"--set uninstall=true", "cleat-whereabouts", "CustomResourceDefinition"},
		{"--set multiNetwork.hotPlug=true", "--hot-plug", "--multus-config"},
		{"--set multiNetwork.multusConfig.namespaceIsolation=true", `"namespaceIsolation": true`, "--hot-plug"},
		{"--set whereabouts.namespace=pools", `namespace: "pools"`, "namespace=kube-system"},
		{"--set mode=flannel,netConf.Network=10.5.0.0/16", `"Network": "10.5.0.0/16"`, "--ip-blackhole-route"},
		{"--set mode=flannel,existingConfigMap=theirs", `name: "theirs"`, "kind: ConfigMap"},
		{"--set uninstall=true", "maxUnavailable: 100%", "initContainers"},
		{"--set masquerade.exempt={10.0.0.0/8,fd00::/8}", "--masquerade-exempt=fd00::/8", "--standalone"},
		{"--set masquerade.enabled=false", "--kube-subnet-mgr", "--ip-masq"},
		{"--set apiServer.host=api.example,image.tag=v2", `value: "api.example"`, ":0.1.0"},
		{"", "--healthz-ip=127.0.0.1", "monitoring.coreos.com"},
		{"--set monitoring=null", "--healthz-ip=127.0.0.1", "grafana_dashboard"},
		{"--set monitoring.podMonitor.enabled=true", "--healthz-ip=0.0.0.0", "PrometheusRule"},
		{"--set monitoring.podMonitor.enabled=true,health.address=::", "kind: PodMonitor", "--healthz-ip=0.0.0.0"},
		{"--set monitoring.podMonitor.enabled=true,uninstall=true", "--healthz-ip=127.0.0.1", "PodMonitor"},
		{"--set monitoring.alerts.enabled=true,monitoring.alerts.disabled={CleatCallsSlow}", "{{ $labels.node }}", "CleatCallsSlow"},
		{"--set monitoring.alerts.enabled=true,monitoring.alerts.runbookURL=https://wiki.example/net", "example/net#cleatagentdown", "blob/main"},
		{"--set monitoring.dashboard.enabled=true,monitoring.labels=null", `grafana_dashboard: "1"`, "--healthz-ip=0.0.0.0"},
		{"--values " + chart + "/values-k3s.yaml", "/host/var/lib/rancher/k3s/data/cni", "/opt/cni"},
	} {
		if out, err := render(test.args); err != nil || !strings.Contains(out, test.want) || strings.Contains(out, test.not) {
			t.Errorf("%s: want %q and no %q, got (%v):\n%s", test.args, test.want, test.not, err, out)
		}
	}
}

func TestChartRefusesBadValues(t *testing.T) {
	for values, want := range map[string]string{
		"mode=cilium":                                                    "mode",
		"mode=calico,masquerade.enabled=false":                           "natOutgoing",
		"mode=calico,netConf.Network=10.5.0.0/16":                        "IPPools",
		"multiNetwork.enabled=maybe":                                     "enabled",
		"multiNetwork.enabled=false,multiNetwork.hotPlug=true":           "multiNetwork.enabled=true",
		"whereabouts.reclaimSeconds=0":                                   "reclaimSeconds",
		"mode=calico,networkPolicy.enabled=false":                        "always on",
		"networkPolicy.enabled=maybe":                                    "enabled",
		"networkPolicy.audit=yes":                                        "audit",
		"mode=plugins,networkPolicy.enabled=true":                        "mode overlay, flannel or calico",
		"mode=plugins,networkPolicy.keepConnections=true":                "networkPolicy.enabled=true",
		"networkPolicy.dns.minTTL=11h60m1s":                              "from 1s to 12h",
		"networkPolicy.dns.minTTL=0s":                                    "from 1s to 12h",
		"mode=flannel,existingConfigMap=theirs,networkPolicy.audit=true": "networkPolicy.enabled=true",
		"monitoring.alerts.enabled=true,monitoring.alerts.disabled={Ca}": "CleatAgentDown",
		"monitoring.podMonitor.interval=soon":                            "such as 30s",
		"flows.log=flows.json":                                           "absolute path",
		"mode=plugins,flows.log=-":                                       "flows.enabled=true",
		"viewer.subjects[0].kind=User,viewer.subjects[0].name=a":         "viewer.enabled=true",
		"viewer.enabled=true --kube-version 1.29.9":                      "Kubernetes 1.30",
		"mod=plugins":                    "'mod'",
		"mode=flannel":                   "existingConfigMap",
		"mode=plugins,handover=true":     "uninstall",
		"uninstall=true,handover=true":   "mode flannel, calico or plugins",
		"netConf.Backend.Type=ipsec":     "Type",
		"netConf.Network=10.244.0.0":     `netConf.Network: "10.244.0.0" is not an IPv4 network such as 10.244.0.0/16`,
		"netConf.IPv6Network=10.0.0.0/8": "is not an IPv6 network",
		"whereabouts.namespace=Pools":    "is not a namespace",
		"paths.criSocket=k3s.sock":       "is not an absolute path",
		"maxUnavailable=half":            "from 1% to 100%",
		"masquerade.exempt={10.0.0/33}":  `masquerade.exempt: "10.0.0/33" is not a network`,
		"paths.cniBinDir=opt/cni/bin":    "cniBinDir",
		"health.port=0":                  "port",
		"apiServer.host=https://api":     "host",
		"maxUnavailable=0":               "maxUnavailable",
	} {
		if out, err := render("--set " + values); err == nil || !strings.Contains(out, want) || strings.Contains(out, "pattern") {
			t.Errorf("%s: want a refusal that names %q, got (%v):\n%s", values, want, err, out)
		}
	}
}
