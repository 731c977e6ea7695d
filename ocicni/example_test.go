package ocicni_test

import (
	"context"
	"fmt"
	"log"

	types100 "github.com/containernetworking/cni/pkg/types/100"

	"github.com/cleatnet/cleat/ocicni"
)

// A pod's life on the default network, with a published port.
func Example() {
	cni, err := ocicni.InitCNI("", ocicni.DefaultConfDir, ocicni.DefaultBinDir)
	if err != nil {
		log.Panic(err)
	}
	defer func() { _ = cni.Shutdown() }()

	pod := ocicni.PodNetwork{
		Namespace: "default", Name: "web", ID: "4f3c2a", NetNS: "/run/netns/web",
		RuntimeConfig: map[string]ocicni.RuntimeConfig{cni.GetDefaultNetworkName(): {
			IP:           "10.89.0.7",
			PortMappings: []ocicni.PortMapping{{HostPort: 8080, ContainerPort: 80, Protocol: "tcp"}},
		}},
	}
	attached, err := cni.SetUpPod(pod)
	if err != nil {
		log.Panic(err) // It has rolled back.
	}
	result, err := types100.GetResult(attached[0].Result)
	if err != nil {
		log.Panic(err)
	}
	fmt.Println(attached[0].Name, attached[0].Ifname, result.IPs[0].Address.String())

	// The ID is all that teardown needs.
	fmt.Println(cni.TearDownPod(ocicni.PodNetwork{ID: pod.ID}))
	// Output:
	// pods eth0 10.89.0.7/24
	// <nil>
}

// A pod on two networks gets both or neither.
func ExampleNetAttachment() {
	cni, err := ocicni.InitCNINoInotify("", "", "")
	if err != nil {
		log.Panic(err)
	}
	pod := ocicni.PodNetwork{
		Namespace: "default", Name: "web", ID: "9b1d07", NetNS: "/run/netns/web",
		Networks: []ocicni.NetAttachment{{Name: "back", Ifname: "db0"}, {Name: "front"}},
	}
	attached, err := cni.SetUpPod(pod)
	if err != nil {
		log.Panic(err)
	}
	for _, a := range attached {
		fmt.Println(a.Ifname, "is on", a.Name)
	}
	if err := cni.TearDownPod(pod); err != nil {
		log.Panic(err)
	}
	// Output:
	// db0 is on back
	// eth0 is on front
}

// When it starts, a runtime checks the network and frees what lost pods left.
func Example_startUp() {
	cni, err := ocicni.InitCNI("", "")
	if err != nil {
		log.Panic(err)
	}
	defer func() { _ = cni.Shutdown() }()

	ctx := context.Background()
	if err := cni.StatusWithContext(ctx); err != nil {
		log.Panic(err) // A runtime would report "not ready", and ask again.
	}
	running := []*ocicni.PodNetwork{{ID: "4f3c2a"}, {ID: "9b1d07"}}
	if err := cni.GC(ctx, running); err != nil {
		log.Panic(err)
	}
	fmt.Println(cni.GetDefaultNetworkName(), "is ready")
	// Output: pods is ready
}
