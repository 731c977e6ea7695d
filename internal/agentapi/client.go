//go:build linux

package agentapi

import (
	"encoding/json"
	"errors"
	"io/fs"
	"net"
	"path/filepath"
	"syscall"
	"time"

	"github.com/cleatnet/cleat/internal/cni"
)

// SocketPath returns the socket in the ledger's run directory.
func SocketPath(runDir string) string { return filepath.Join(runDir, "agent.sock") }

// Request is a question for the agent.
type Request struct {
	Op   Op              `json:"op"`
	Body json.RawMessage `json:"body,omitempty"`
	// Timeout is how long the agent may work on the request. The caller waits a little longer, to hear why it failed.
	Timeout time.Duration `json:"patience"`
}

// Answer has a body, or an error with its CNI code.
type Answer struct {
	Body  json.RawMessage `json:"body,omitempty"`
	Error string          `json:"error,omitempty"`
	Code  cni.Code        `json:"code,omitempty"`
	Kind  string          `json:"kind,omitempty"`
}

// ErrNoAgent means that nobody listens on the socket.
var ErrNoAgent = errors.New("cleatd is not running on this host")

// ErrForeign means that what listens on the socket is not Cleat's.
var ErrForeign = errors.New("another program listens there")

// AwaitRestart waits a while for an agent that was killed, which shows by the socket that it has left.
// After a runtime's crash all pods start at once, and a kubelet would retry a failed one only much later.
func AwaitRestart(runDir string) {
	killed := false
	for deadline := time.Now().Add(Timeout); time.Now().Before(deadline); time.Sleep(50 * time.Millisecond) {
		conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Net: "unix", Name: SocketPath(runDir)})
		if err == nil {
			_ = conn.Close()
			return
		} else if killed = killed || errors.Is(err, syscall.ECONNREFUSED); !killed {
			return
		}
	}
}

// Ask sends a request with a body, which may be nil, and waits for the answer until the timeout.
func Ask[T any](runDir string, op Op, body any, timeout time.Duration) (T, error) {
	return askAt[T](SocketPath(runDir), op, body, timeout)
}

func askAt[T any](socket string, op Op, body any, timeout time.Duration) (result T, err error) {
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Net: "unix", Name: socket})
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ECONNREFUSED) {
		return result, cni.TryAgainLater.Errorf("%w", ErrNoAgent)
	} else if err != nil {
		return result, cni.TryAgainLater.Errorf("reach cleatd: %w", err)
	}
	defer conn.Close()
	var answer Answer
	request, err := encode(op, body, timeout)
	if err == nil {
		err = conn.SetDeadline(time.Now().Add(timeout + time.Second))
	}
	if err == nil {
		// The line break makes an HTTP server, such as the reference DHCP daemon, refuse the request at once.
		_, err = conn.Write(append(request, '\n'))
	}
	if err == nil {
		err = json.NewDecoder(conn).Decode(&answer)
	}
	if _, foreign := errors.AsType[*json.SyntaxError](err); foreign {
		return result, cni.TryAgainLater.Errorf("%s: %w", socket, ErrForeign)
	} else if err != nil {
		return result, cni.TryAgainLater.Errorf("cleatd did not answer: %w", err)
	}
	return open[T](answer)
}

func encode(op Op, body any, timeout time.Duration) ([]byte, error) {
	return json.Marshal(Request{op, cni.JSON(body), timeout})
}
