package main

import (
	"crypto/sha256"
	"fmt"
	"net/netip"
	"strconv"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

const (
	network       = "bench"
	bridge        = "bench0"
	firstHostPort = 10000
)

var (
	subnet  = netip.MustParsePrefix("10.89.0.0/16")
	gateway = subnet.Addr().Next()
)

// mapping is a published port, in the form of CNI's portMappings.
type mapping struct {
	HostPort      int    `json:"hostPort"`
	ContainerPort int    `json:"containerPort"`
	Protocol      string `json:"protocol"`
}

// pod is a container and what its runtime knows of it.
type pod struct {
	*nettest.Container
	ports []mapping
	// address is for a stack that leaves IPAM to the runtime.
	address netip.Addr
	// result is the answer to ADD, which a runtime hands back on DEL.
	result []byte
}

// newPod makes a pod that shares no ID, address or host port with an earlier one.
func (h *host) newPod() *pod {
	h.made++
	h.lastAddress = h.lastAddress.Next()
	id := fmt.Sprintf("%x", sha256.Sum256([]byte(strconv.Itoa(h.made))))
	port := firstHostPort + 2*h.made
	return &pod{
		Container: h.NewContainer(id),
		ports:     []mapping{{port, 80, "tcp"}, {port + 1, 443, "tcp"}},
		address:   h.lastAddress,
	}
}
