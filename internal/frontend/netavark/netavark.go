// Package netavark speaks the protocol of netavark's driver plugins, which Podman 5
// uses in place of CNI. It only translates: each network is one of the type "cleat".
package netavark

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/filelock"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/base/release"
	"github.com/cleatnet/cleat/internal/cni"
)

const (
	apiVersion    = "1.0.0"
	maxInputBytes = 4 << 20
)

// Handles reports whether the arguments are a call from Podman or netavark. The calls that read standard input never
// come from a terminal.
func Handles(args []string) bool {
	if len(args) == 0 {
		return false
	}
	_, notTerminal := unix.IoctlGetTermios(unix.Stdin, unix.TCGETS)
	return args[0] == "info" || notTerminal != nil && slices.Contains([]string{"create", "setup", "teardown"}, args[0])
}

// Main answers a call from Podman or netavark, and returns the exit code.
func Main(args []string) int {
	kernel.AsyncLinkDeletion = true
	filelock.ShareTimeout()
	answer, err := serve(args[0], args[1:], os.Stdin)
	if err != nil {
		fmt.Printf("%s\n", cni.JSON(map[string]string{"error": strings.ReplaceAll(err.Error(), "\n", "; ")}))
		return 1
	}
	if answer != nil {
		fmt.Printf("%s\n", cni.JSON(answer))
	}
	return 0
}

func serve(verb string, args []string, stdin io.Reader) (answer any, err error) {
	if forContainer := verb == "setup" || verb == "teardown"; forContainer && len(args) != 1 {
		return nil, fmt.Errorf("%s takes one argument, the path of the container's network namespace", verb)
	} else if !forContainer && len(args) > 0 {
		return nil, fmt.Errorf("%s is for Podman to call, and takes no argument; see 'cleat --help'", verb)
	} else if verb == "info" {
		return map[string]string{"version": release.Version, "api_version": apiVersion}, nil
	}
	input, err := io.ReadAll(io.LimitReader(stdin, maxInputBytes+1))
	switch {
	case err != nil:
		return nil, fmt.Errorf("read the input: %w", err)
	case len(input) > maxInputBytes:
		return nil, fmt.Errorf("the input is larger than the limit of %d MiB", maxInputBytes>>20)
	case verb == "create":
		return create(input)
	case verb == "setup":
		return setUp(args[0], input)
	}
	return nil, tearDown(args[0], input)
}

func decode(input []byte, into any) error {
	err := json.Unmarshal(input, into)
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok && wrong.Field != "" {
		return fmt.Errorf("%s: %s does not fit there", wrong.Field, wrong.Value)
	} else if err != nil {
		return fmt.Errorf("the input is not what netavark sends: %w", err)
	}
	return nil
}
