package networks

import (
	"encoding/json"
	"net"
	"os"
	"sync"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/cluster/multinet"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// setUpCluster stands in for the agent's socket. It has every pod, and all have the same annotations.
type cluster struct {
	net.Listener
	mutex       sync.Mutex
	annotations map[string]string
	definitions map[string]string
	// asked, if not nil, is called before each answer.
	asked func(agentapi.Op)
}

// setUpCluster starts one with these definitions.
func setUpCluster(n *nettest.Node, definitions map[string]string) *cluster {
	n.T.Helper()
	c := &cluster{annotations: map[string]string{}, definitions: definitions}
	n.Must(func() error {
		if err := os.MkdirAll("/run/cleat", 0o700); err != nil {
			return err
		}
		listener, err := net.ListenUnix("unix", &net.UnixAddr{Net: "unix", Name: agentapi.SocketPath("/run/cleat")})
		if c.Listener = listener; err == nil {
			listener.SetUnlinkOnClose(false) // That would happen outside the node's mounts.
		}
		return err
	})
	n.T.Cleanup(func() { _ = c.Close() })
	go func() {
		for conn, err := c.Accept(); err == nil; conn, err = c.Accept() {
			var request agentapi.Request
			if json.NewDecoder(conn).Decode(&request) == nil {
				_ = json.NewEncoder(conn).Encode(c.answer(request))
			}
			_ = conn.Close()
		}
	}()
	return c
}

func (c *cluster) answer(request agentapi.Request) agentapi.Answer {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if c.asked != nil {
		c.asked(request.Op)
	}
	switch request.Op {
	case agentapi.GetPod:
		var pod ledger.Pod
		err := json.Unmarshal(request.Body, &pod)
		return agentapi.Reply(agentapi.Pod{Pod: pod, Annotations: c.annotations}, err)
	case agentapi.GetDefinition:
		var name agentapi.Name
		if json.Unmarshal(request.Body, &name) != nil || c.definitions[name.Name] == "" {
			return agentapi.Reply(nil, agentapi.ErrMissing)
		}
		return agentapi.Reply(agentapi.Definition{Config: c.definitions[name.Name]}, nil)
	default:
		return agentapi.Reply(struct{}{}, nil)
	}
}

// annotate sets the pods' networks annotation.
func (c *cluster) annotate(text string) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	c.annotations[multinet.NetworksAnnotation] = text
}
