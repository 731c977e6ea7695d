package ocicni_test

import (
	"context"
	"fmt"
	"reflect"
	"strings"
	"testing"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/google/go-cmp/cmp"

	"github.com/cleatnet/cleat/ocicni"
)

// The signatures of cri-o/ocicni. Assigning both ways rules out an extra
// method, which would break callers' fakes.
type original interface {
	Name() string
	GetDefaultNetworkName() string
	SetUpPod(ocicni.PodNetwork) ([]ocicni.NetResult, error)
	SetUpPodWithContext(context.Context, ocicni.PodNetwork) ([]ocicni.NetResult, error)
	TearDownPod(ocicni.PodNetwork) error
	TearDownPodWithContext(context.Context, ocicni.PodNetwork) error
	GetPodNetworkStatus(ocicni.PodNetwork) ([]ocicni.NetResult, error)
	GetPodNetworkStatusWithContext(context.Context, ocicni.PodNetwork) ([]ocicni.NetResult, error)
	GC(context.Context, []*ocicni.PodNetwork) error
	Status() error
	StatusWithContext(context.Context) error
	Shutdown() error
}

var (
	_ original                                                          = ocicni.CNIPlugin(nil)
	_ ocicni.CNIPlugin                                                  = original(nil)
	_ *types.Result                                                     = &new(ocicni.NetResult).Result
	_ func(string, string, ...string) (ocicni.CNIPlugin, error)         = ocicni.InitCNI
	_ func(string, string, string, ...string) (ocicni.CNIPlugin, error) = ocicni.InitCNIWithCache
	_ func(string, string, string, ...string) (ocicni.CNIPlugin, error) = ocicni.InitCNINoInotify
)

func TestAPIShape(t *testing.T) {
	got := []string{ocicni.CNIPluginName, ocicni.DefaultInterfaceName, ocicni.DefaultConfDir, ocicni.DefaultBinDir}
	for _, value := range []any{
		ocicni.PodNetwork{}, ocicni.NetAttachment{}, ocicni.NetResult{}, ocicni.RuntimeConfig{},
		ocicni.PortMapping{}, ocicni.IpRange{}, ocicni.BandwidthConfig{},
	} {
		var fields []string
		for field := range reflect.TypeOf(value).Fields() {
			text := strings.TrimSpace(fmt.Sprint(field.Name, " ", field.Type, " ", field.Tag.Get("json")))
			if field.Anonymous {
				text = field.Name
			}
			fields = append(fields, strings.ReplaceAll(text, "ocicni.", ""))
		}
		got = append(got, strings.Join(fields, "; "))
	}
	want := []string{
		"cni", "eth0", "/etc/cni/net.d", "/opt/cni/bin",
		"Name string; Namespace string; ID string; UID string; NetNS string; Networks []NetAttachment; " +
			"RuntimeConfig map[string]RuntimeConfig; Aliases map[string][]string",
		"Name string; Ifname string",
		"Result types.Result; NetAttachment",
		"IP string; MAC string; PortMappings []PortMapping; Bandwidth *BandwidthConfig; IpRanges [][]IpRange; " +
			"CgroupPath string; PodAnnotations *map[string]string io.kubernetes.cri.pod-annotations,omitempty",
		"HostPort int32 hostPort; ContainerPort int32 containerPort; Protocol string protocol; HostIP string hostIP",
		"Subnet string subnet; RangeStart string rangeStart,omitempty; RangeEnd string rangeEnd,omitempty; Gateway string gateway,omitempty",
		"IngressRate uint64; IngressBurst uint64; EgressRate uint64; EgressBurst uint64",
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("-want +got:\n%s", diff)
	}
}
