package nettest

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
)

// Plugins is the directory where Main installed Cleat.
var Plugins string

// Main is the body of a TestMain: it builds and installs Cleat, and runs the tests.
func Main(run func() int) int {
	dir, err := os.MkdirTemp("", "cleat-test-")
	if err == nil {
		defer os.RemoveAll(dir)
		Plugins = filepath.Join(dir, "plugins")
		err = install(dir)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		return 1
	}
	return run()
}

// MainWithAgent is Main for tests that need cleatd too.
func MainWithAgent(run func() int) int {
	return Main(func() int {
		AgentProgram = filepath.Join(filepath.Dir(Plugins), "cleatd")
		if err := runAll(build("cleatd", AgentProgram), exec.Command(filepath.Join(filepath.Dir(Plugins), "cleat"), "install", "--agent=false", "--bin-dir", Plugins)); err != nil {
			fmt.Fprintln(os.Stderr, err)
			return 1
		}
		return run()
	})
}

// build makes a program, or copies it from the directory that CLEAT_TEST_PROGRAMS names.
func build(command, program string) *exec.Cmd {
	if prebuilt := os.Getenv("CLEAT_TEST_PROGRAMS"); prebuilt != "" {
		return exec.Command("cp", filepath.Join(prebuilt, command), program)
	}
	return exec.Command("go", "build", "-trimpath", "-tags=grpcnotrace", "-ldflags=-s -w", "-o", program, "github.com/cleatnet/cleat/cmd/"+command)
}

func install(dir string) error {
	// Rootless runtimes must be able to run the plugins too.
	if err := os.Chmod(dir, 0o755); err != nil {
		return err
	}
	program := filepath.Join(dir, "cleat")
	return runAll(build("cleat", program), exec.Command(program, "install", "--agent=false", "--bin-dir", Plugins))
}

func runAll(commands ...*exec.Cmd) error {
	for _, cmd := range commands {
		cmd.Env = append(os.Environ(), "CGO_ENABLED=0")
		if out, err := cmd.CombinedOutput(); err != nil {
			return fmt.Errorf("%s: %w\n%s", cmd, err, out)
		}
	}
	return nil
}
