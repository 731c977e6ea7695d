package preflight

import (
	"cmp"
	"context"
	"maps"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/cleatnet/cleat/internal/cluster/kube"
)

const noEtcd = "Cleat does not read Calico's etcd datastore; move it to Kubernetes with `calicoctl datastore migrate` first"

type daemonSet struct {
	Metadata kube.Meta
	Spec     struct {
		Template struct {
			Spec struct {
				Containers []container
				Volumes    []volume
			}
		}
	}
}

type volume struct {
	Name     string
	HostPath struct{ Path string }
}

type container struct {
	Name string
	Env  []struct {
		Name, Value string
		ValueFrom   *struct{ ConfigMapKeyRef *struct{ Name, Key string } }
	}
	EnvFrom []struct{ ConfigMapRef, SecretRef *struct{ Name string } }
}

// configMaps are those of Calico's manifests and operator, which are all that the agent may read.
var configMaps = []string{"calico-config", "canal-config", "cni-config"}

type configMap struct {
	Metadata kube.Meta
	Data     map[string]string
}

// trusts reports whether a namespace's objects count. A tenant must not be able to keep nodes out, by giving its own
// objects the names of Calico's. An operator can tell the two apart, and so sees all.
func (s *survey) trusts(namespace string) bool {
	return s.node == "" || namespace == "kube-system" || namespace == "calico-system"
}

// daemonSets checks calico-node's environment, which has much of Calico's configuration.
func (s *survey) daemonSets(ctx context.Context) error {
	var all []daemonSet
	for _, name := range []string{"calico-node", "canal"} {
		if err := each(ctx, s, "/apis/apps/v1/daemonsets", "metadata.name="+name, func(one daemonSet) { all = append(all, one) }); err != nil {
			return err
		}
	}
	for _, one := range all {
		if !s.trusts(one.Metadata.Namespace) {
			continue
		}
		object := "DaemonSet " + one.Metadata.Namespace + "/" + one.Metadata.Name
		s.directories(object, one.Spec.Template.Spec.Volumes)
		for _, c := range one.Spec.Template.Spec.Containers {
			if c.Name != "calico-node" {
				continue
			}
			variables, err := s.variablesOf(ctx, object, one.Metadata.Namespace, c)
			if err != nil {
				return err
			}
			s.environment(object, variables)
			s.felixSkipsIPv6 = s.felixSkipsIPv6 || strings.EqualFold(variables["FELIX_IPV6SUPPORT"], "false")
		}
	}
	return nil
}

// directories checks that Cleat is installed where the runtime looks. Otherwise it would remove Felix's rules and leave Calico's
// plugin in use, with a token that nothing renews.
func (s *survey) directories(object string, volumes []volume) {
	for _, dir := range []struct {
		volume, ours, value string
		// hasCalico shows that two paths lead to the same place.
		hasCalico bool
	}{
		{"cni-bin-dir", s.options.BinDir, "paths.cniBinDir", s.takesOver},
		{"cni-net-dir", s.options.ConfDir, "paths.cniConfDir", s.hasConflist},
	} {
		i := slices.IndexFunc(volumes, func(one volume) bool { return one.Name == dir.volume && one.HostPath.Path != "" })
		if i < 0 {
			continue
		}
		const text = "its %s is %s: give the chart's %s the same value"
		switch theirs, ours := filepath.Clean(volumes[i].HostPath.Path), filepath.Clean(dir.ours); {
		case theirs == ours:
		case s.node == "":
			s.add(differs, object, text, dir.volume, theirs, dir.value)
		case !dir.hasCalico:
			s.add(refused, object, text, dir.volume, theirs, dir.value)
		}
	}
}

func (s *survey) variablesOf(ctx context.Context, object, namespace string, c container) (map[string]string, error) {
	variables := map[string]string{}
	for _, from := range c.EnvFrom {
		// The manifests' own has only the API server's address.
		if source := cmp.Or(from.ConfigMapRef, from.SecretRef); source != nil && source.Name != "kubernetes-services-endpoint" {
			s.add(differs, object, "its variables from %s were not checked, and Cleat does not get them", source.Name)
		}
	}
	for _, v := range c.Env {
		switch {
		case v.ValueFrom == nil:
			variables[v.Name] = v.Value
		case v.ValueFrom.ConfigMapKeyRef != nil && slices.Contains(configMaps, v.ValueFrom.ConfigMapKeyRef.Name):
			var source configMap
			if _, err := s.get(ctx, kube.Path("api/v1", namespace, "configmaps", v.ValueFrom.ConfigMapKeyRef.Name), &source); err != nil {
				return nil, err
			}
			variables[v.Name] = source.Data[v.ValueFrom.ConfigMapKeyRef.Key]
		case !nodeOwn().MatchString(v.Name):
			s.add(differs, object, "the value of %s was not checked, and Cleat does not get it", v.Name)
		}
	}
	return variables, nil
}

// nodeOwn matches the variables that concern calico-node's process, or only its first start in a cluster.
var nodeOwn = sync.OnceValue(func() *regexp.Regexp {
	return regexp.MustCompile(`^(NODENAME|NAMESPACE|POD_NAME|POD_NAMESPACE|CALICO_K8S_NODE_REF|CLUSTER_TYPE|WAIT_FOR_DATASTORE|` +
		`NO_DEFAULT_POOLS|CALICO_IPV[46]POOL_.*|CALICO_DISABLE_FILE_LOGGING|CALICO_MANAGE_CNI|CALICO_STARTUP_LOGLEVEL|CALICO_CGROUP_PATH|` +
		`CALICO_API_GROUP|CALICO_ROUTER_ID|BGP_LOGSEVERITYSCREEN|KUBERNETES_SERVICE_.*|ETCD_.*|FIPS_MODE_ENABLED|CA_CERT_.*|(?i:https?_proxy|no_proxy))$`)
})

func (s *survey) environment(object string, variables map[string]string) {
	// Calico's default is etcd.
	if !strings.EqualFold(variables["DATASTORE_TYPE"], "kubernetes") {
		s.add(refused, object, "DATASTORE_TYPE is not kubernetes: %s", noEtcd)
	}
	if variables["FELIX_"+strings.ToUpper(hostAction)]+plain(s.felix[hostAction]) == "" {
		s.add(stopsTakeover, object, "%s is not set, so Felix drops what pods send to their node, and Cleat would accept it; "+
			"set it to Drop in the FelixConfiguration default", hostAction)
	}
	var own []string
	for _, name := range slices.Sorted(maps.Keys(variables)) {
		switch value := variables[name]; {
		case strings.HasPrefix(name, "FELIX_"):
			if s.felixVariable(object, name, value) {
				own = append(own, name)
			}
		case nodeOwn().MatchString(name):
			own = append(own, name)
		default:
			s.nodeVariable(object, name, value)
		}
	}
	if len(own) > 0 {
		s.add(unused, object, "%s", strings.Join(own, ", "))
	}
}

func (s *survey) nodeVariable(object, name, value string) {
	setting := name + " is " + value
	switch name {
	case "DATASTORE_TYPE":
	case "CALICO_NETWORKING_BACKEND":
		switch value {
		case "none":
			s.add(refused, object, "%s: %s", setting, policyOnly)
		case "vxlan":
			s.withoutBGP = object
		}
	case "USE_POD_CIDR":
		if value == "true" {
			s.add(refused, object, "%s: %s", setting, otherIPAM)
		}
	case "IP", "IP6", "IP_AUTODETECTION_METHOD", "IP6_AUTODETECTION_METHOD":
		if !slices.Contains([]string{"", "autodetect", "none", "first-found"}, value) {
			s.add(differs, object, "%s: a node keeps the address that it has published. For new nodes, see the agent's flag --iface", setting)
		}
	case "AS":
		s.add(differs, object, "%s: a node keeps its annotation projectcalico.org/ASNumber, and a new one has BGPConfiguration's number", setting)
	default:
		s.add(differs, object, "%s is set: Cleat has no such setting", name)
	}
}
