//go:build e2e

package e2e

import (
	"context"
	"net"
	"path/filepath"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"
)

const deviceResource = "cleat.invalid/port"

// devicePlugin offers devices that are only names.
type devicePlugin struct {
	api.UnimplementedDevicePluginServer
	ids []string
}

func (*devicePlugin) GetDevicePluginOptions(context.Context, *api.Empty) (*api.DevicePluginOptions, error) {
	return new(api.DevicePluginOptions), nil
}

func (p *devicePlugin) ListAndWatch(_ *api.Empty, stream api.DevicePlugin_ListAndWatchServer) error {
	var list api.ListAndWatchResponse
	for _, id := range p.ids {
		list.Devices = append(list.Devices, &api.Device{ID: id, Health: api.Healthy})
	}
	err := stream.Send(&list)
	<-stream.Context().Done()
	return err
}

func (*devicePlugin) Allocate(context.Context, *api.AllocateRequest) (*api.AllocateResponse, error) {
	return &api.AllocateResponse{ContainerResponses: []*api.ContainerAllocateResponse{{}}}, nil
}

// offerDevices registers a plugin with a node's kubelet, through the node's disk.
func (c *cluster) offerDevices(node string, ids ...string) {
	c.t.Helper()
	dir := filepath.Join(c.on(node, "echo $BED_DIR"), node, api.DevicePluginPath)
	listener, err := net.Listen("unix", filepath.Join(dir, "port.sock"))
	c.require(err)
	server := grpc.NewServer()
	api.RegisterDevicePluginServer(server, &devicePlugin{ids: ids})
	go func() { _ = server.Serve(listener) }()
	c.t.Cleanup(server.Stop)

	conn, err := grpc.NewClient("unix:"+filepath.Join(dir, "kubelet.sock"), grpc.WithTransportCredentials(insecure.NewCredentials()))
	c.require(err)
	defer conn.Close()
	_, err = api.NewRegistrationClient(conn).Register(c.t.Context(), &api.RegisterRequest{Version: api.Version, Endpoint: "port.sock", ResourceName: deviceResource})
	c.require(err)
	c.awaitOn(node, "the devices", "kubectl get node "+node+` -o json | jq -e '.status.allocatable["`+deviceResource+`"] | tonumber > 0'`)
}

func (c *cluster) testDevices() {
	const infoDir = "/run/k8s.cni.cncf.io/devinfo"
	c.on("n1", `mkdir -p `+infoDir+`/dp; for id in a b; do
		echo '{"type": "pci", "pci": {"pci-address": "'$id'"}}' >`+infoDir+`/dp/cleat.invalid-port-$id-device.json; done`)
	c.offerDevices("n1", "a", "b")
	c.create(definitionYAML("port", deviceResource, `"type": "macvlan", "master": "eth0", "ipam": {"type": "host-local", "subnet": "10.6.0.0/24"}`) +
		strings.Replace(asking("port,port", podYAML("ported", "n1", 0)), "{name: web,", "{name: web, resources: {limits: {"+deviceResource+": 2}},", 1))
	if got := c.awaitStatus("ported", `[.[1:][]["device-info"].pci["pci-address"]] | join(" ")`); got != "a b" {
		c.t.Errorf("its devices: got %q, want a and b", got)
	}
	c.kubectl("annotate", "--overwrite", "pod", "ported", "k8s.v1.cni.cncf.io/networks=port,port,port")
	c.awaitOn("cp", "a warning", "kubectl events --for pod/ported --types Warning | grep 'needs a device of "+deviceResource+"'")
	c.kubectl("delete", "pod", "ported", "--timeout", timeout.String())
	c.awaitOn("n1", "the devices' files to go", `test -z "$(ls `+infoDir+`/cni)"`)
}
