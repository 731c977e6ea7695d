package agent

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/cni"
)

const (
	// MaxRequestBytes limits the size of one request.
	MaxRequestBytes = 8 << 20
	// CallTimeout limits the time of one call, whatever the request asks for.
	CallTimeout = time.Minute
	// MaxCalls bounds the memory that a burst of pods can take. The rest wait in the socket's queue.
	MaxCalls = 512
)

// Handler answers one kind of request. Its result is sent as JSON.
type Handler func(context.Context, agentapi.Request) (any, error)

// Handle registers the handler of a socket call.
func (a *Agent) Handle(op agentapi.Op, handler Handler) {
	if a.handlers[op] != nil {
		panic("two features handle the request " + op)
	}
	a.handlers[op] = handler
}

// WithBody returns a Handler that decodes the request's body for handle.
func WithBody[T, R any](handle func(context.Context, T) (R, error)) Handler {
	return func(ctx context.Context, request agentapi.Request) (any, error) {
		var body T
		if err := json.Unmarshal(request.Body, &body); err != nil {
			return nil, cni.DecodingFailure.Errorf("the request %s: %w", request.Op, err)
		}
		return handle(ctx, body)
	}
}

// maxQuestions is how many calls of one Limited handler may run or wait. It is far below MaxCalls.
const maxQuestions = 64

// Limited is for a costly request that a user with read-only rights can make. Only so many run at once, and few may wait, so they
// never take the places of the plugins' calls.
func Limited(atOnce int, handle Handler) Handler {
	admitted, running := make(chan struct{}, maxQuestions), make(chan struct{}, atOnce)
	return func(ctx context.Context, request agentapi.Request) (any, error) {
		select {
		case admitted <- struct{}{}:
			defer func() { <-admitted }()
			select {
			case running <- struct{}{}:
				defer func() { <-running }()
				return handle(ctx, request)
			case <-ctx.Done():
			}
		default:
		}
		return nil, fmt.Errorf("cleatd is busy with other requests for %s; try again", request.Op)
	}
}

func (a *Agent) answer(ctx context.Context, request agentapi.Request) (any, error) {
	if handle := a.handlers[request.Op]; handle != nil {
		return handle(ctx, request)
	} else if a.kubernetes == nil {
		// Calls that need the API server have no handler then. On this error, a plugin uses a kubeconfig of its own.
		return nil, cni.TryAgainLater.Errorf("%w", agentapi.ErrNoCluster)
	}
	return nil, UnknownRequest(request.Op)
}

// UnknownRequest is the answer to a request that a newer release has added.
func UnknownRequest(op agentapi.Op) error {
	return fmt.Errorf("cleatd does not know the request %.40q; upgrade it", op)
}

// Socket is a path at which plugins and commands reach the agent. Every socket answers every registered call.
type Socket struct {
	agent *Agent
	path  string
	// listener is nil while the socket is closed. file identifies its inode.
	listener *net.UnixListener
	file     fs.FileInfo
}

// NewSocket returns a socket that is not open yet.
func (a *Agent) NewSocket(path string) *Socket { return &Socket{agent: a, path: path} }

// Keep opens the socket, or opens it again if its file was deleted, and then reports restored.
// The caller must hold a lock that proves any other file at the path to be a dead agent's.
func (s *Socket) Keep(ctx context.Context) (restored bool, _ error) {
	former := s.listener
	if former != nil && !s.deleted() {
		return false, nil
	} else if err := s.listen(); former != nil && errors.Is(err, fs.ErrNotExist) {
		// The directory was deleted just after the caller checked its lock. Taking the lock again brings it back.
		return false, Waiting("the run directory")
	} else if err != nil {
		return false, fmt.Errorf("open the agent's socket: %w", err)
	}
	go ServeCalls(ctx, s.listener, s.agent.answer)
	if former != nil {
		_ = former.Close()
		s.agent.Publish(func(now *Snapshot) { now.SocketsRestored++ })
	}
	return former != nil, nil
}

func (s *Socket) listen() error {
	_ = os.Remove(s.path)
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Net: "unix", Name: s.path})
	if err != nil {
		return err
	}
	file, err := os.Stat(s.path)
	if err == nil {
		err = os.Chmod(s.path, 0o600)
	}
	if err != nil {
		_ = listener.Close()
		return err
	}
	listener.SetUnlinkOnClose(false)
	s.listener, s.file = listener, file
	return nil
}

// deleted reports whether the path no longer leads to this socket.
func (s *Socket) deleted() bool {
	current, _ := os.Stat(s.path)
	return !os.SameFile(s.file, current)
}

// Close removes the socket's file, unless the next agent has put its own at the path.
func (s *Socket) Close() {
	if s.listener == nil {
		return
	} else if !s.deleted() {
		_ = os.Remove(s.path)
	}
	_ = s.listener.Close()
	s.listener = nil
}

// ServeCalls answers a listener's connections until it is closed.
func ServeCalls(ctx context.Context, listener *net.UnixListener, answer Handler) {
	for inFlight := make(chan struct{}, MaxCalls); ctx.Err() == nil; {
		conn, err := listener.AcceptUnix()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil {
			time.Sleep(10 * time.Millisecond) // Descriptors may have run out.
			continue
		}
		inFlight <- struct{}{}
		go func() { serveCall(ctx, conn, answer); <-inFlight }()
	}
}

func serveCall(ctx context.Context, conn *net.UnixConn, answer Handler) {
	defer conn.Close()
	var request agentapi.Request
	var result any
	err := errors.Join(
		conn.SetDeadline(time.Now().Add(CallTimeout)),
		json.NewDecoder(io.LimitReader(conn, MaxRequestBytes)).Decode(&request),
		requireOwner(conn),
	)
	if err == nil {
		ctx, cancel := context.WithTimeout(ctx, min(cmp.Or(request.Timeout, CallTimeout), CallTimeout))
		defer cancel()
		result, err = answer(ctx, request)
	}
	_ = json.NewEncoder(conn).Encode(agentapi.Reply(result, err)) // The caller may have given up.
}

// requireOwner admits only the agent's own user. That is root, except in unit tests.
func requireOwner(conn *net.UnixConn) error {
	var caller *unix.Ucred
	raw, err := conn.SyscallConn()
	if err == nil {
		err = raw.Control(func(fd uintptr) { caller, _ = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) })
	}
	if err == nil && (caller == nil || int(caller.Uid) != os.Geteuid()) {
		err = errors.New("cleatd answers only root")
	}
	return err
}
